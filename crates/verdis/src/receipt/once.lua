-- Runs commands unless their id has a receipt. Follows cursor.lua.
local function store_receipt(text)
  return try('SET', key, text, 'PX', ttl)
end

local function retire(receipt, call)
  return receipt and receipt.retired ~= '-' and receipt.retired .. ',' .. call or call
end

-- Set once GET has worked. Without it, a receipt could be written and never read.
local may_read

local function once()
  -- Most ids are new, and then one write both shows that and makes the marker.
  local is_plain = mode == 'once' and header.fingerprint and not (full or header.removes_keys or header.min_replicas)
  if is_plain and may_read and not doubt() then
    local marked = try('SET', key, compose('started', '-', ''), 'PX', ttl, 'NX')
    if marked and marked.ok then return run_and_store(store_receipt, '-') end
  end
  local text, call = try('GET', key), caller:match('^[^.]*')
  if is_error(text) then return refusal(text) end
  may_read = true
  local receipt = text and parse(text)
  if text and not receipt then return { 'unreadable' } end
  local state = receipt and receipt.state or 'open'
  local is_retired = receipt and (',' .. receipt.retired .. ','):find(',' .. call .. ',', 1, true)
  local supersedes = unit[5] and state == 'failed' and receipt.caller ~= caller
    and not is_retired and #receipt.retired < 4096
  local has_run = state ~= 'open' and state ~= 'void' and not supersedes
  -- A transaction matches another by id alone. What failed is no commit, and neither is a batch.
  local is_commit = has_run and state ~= 'failed' and receipt.fingerprint == '-'
  local matches_any = not header.fingerprint and (is_commit or mode == 'void')
  if has_run and (matches_any or receipt.fingerprint == header.fingerprint) then
    return repeat_answer(receipt)
  end

  local why = doubt()
  if has_run or state == 'void' or is_retired then
    if header.again then outlive_request() end
    return why and header.again and { 'unproven', why } or { has_run and 'mismatch' or 'void' }
  end
  if mode == 'look' then return { 'absent' } end
  local retired = receipt and receipt.retired or '-'
  if mode == 'once' then
    if why then return { 'unproven', why } end
    -- A transaction that the ACL refuses has not committed, so it leaves no receipt.
    local rejected = not header.fingerprint and last >= first
      and refuse_group(header.steps, first + 1, -header.steps[first], at)
    if rejected then return { 'ran', table.concat(rejected) } end
    return apply(store_receipt, supersedes and retire(receipt, receipt.caller:match('^[^.]*')) or retired)
  end
  -- 'void' blocks the id. 'fence' blocks only this call, and so does voiding a correction.
  local marker = compose('void', retired, '')
  if supersedes then
    marker = text:gsub(RECEIPT, 'v1 %1 %2 %3 %4 ' .. retire(receipt, call) .. '\n')
  elseif mode == 'fence' then
    marker = compose('open', retire(receipt, call), '')
  end
  return refusal(store_receipt(marker)) or (why and { 'unproven', why }) or { 'void' }
end

