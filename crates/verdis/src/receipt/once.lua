-- Runs commands unless their id has a receipt. Follows cursor.lua.
--
-- Ids are global, so a receipt lives in database 0. That can be flushed while the data stays, so the
-- data's database has a copy.
local function store_receipt(text)
  if header.lasts then return records().write(key, text, ttl) end
  return try('SET', key, text, 'PX', ttl)
end

local has_replicas
local function may_have_replicas()
  if has_replicas == nil then
    local info = not is_denied('INFO') and try('INFO', 'replication')
    has_replicas = type(info) ~= 'string' or not info:find('connected_slaves:0', 1, true)
  end
  return has_replicas
end

local function once()
  local text, call = try('GET', key) and records().read(key), caller:match('^[^.]*')
  if not text and header.db ~= 0 then
    text = in_own_database(function() return try('GET', key) and records().read(key) end)
    if type(text) == 'string' and mode ~= 'look' then store_receipt(text) end
  end
  if is_error(text) then return refusal(text) end
  -- On a Cluster, the id has gone to a key in another slot.
  if text and text:find('^v2 slot ') then
    return header.again and doubt() and { 'unproven', doubt() } or { 'mismatch' }
  end
  local receipt = text and parse(text)
  if text and not receipt then return { 'unreadable' } end
  local state = receipt and receipt.state or 'open'
  local is_retired = receipt and (',' .. receipt.retired .. ','):find(',' .. call .. ',', 1, true)
  local supersedes = may_supersede and state == 'failed' and receipt.caller ~= caller
    and not is_retired and #receipt.retired < 4096
  -- A receipt must outlive every copy of the request.
  if header.again and receipt and not supersedes and (state ~= 'open' or is_retired) then
    records().extend(key, text, ttl)
    in_own_database(records().extend, key, text, ttl)
  end
  local has_run = state ~= 'open' and state ~= 'void' and not supersedes
  -- A transaction has no fingerprint, so any committed transaction with its id is a match. The receipt
  -- of a batch, or of commands that all failed, is not.
  local is_commit = has_run and state ~= 'failed' and receipt.fingerprint == '-'
  local matches_any = not fingerprint and (is_commit or mode == 'void')
  if has_run and (matches_any or receipt.fingerprint == fingerprint) then
    -- This transaction may have committed too, if its receipt was lost before another call wrote this one.
    local why = header.again and not fingerprint and receipt.caller:match('^[^.]*') ~= call and doubt()
    if why then return { 'unproven', why } end
    -- WAIT covers only what this connection wrote.
    local left = (header.touch or may_have_replicas()) and records().time_left(key)
    local longer = left and left >= 0 and format('%d', left + 1) or ttl
    local refused = left and refusal(records().set_time_left(key, text, longer))
    -- A replica refuses the write too, and then WAIT itself falls short.
    if refused and refused[2]:find('^TRYAGAIN') then return refused end
    return repeat_answer(receipt)
  end

  local why = doubt()
  if has_run or state == 'void' or is_retired then
    return why and header.again and { 'unproven', why } or { has_run and 'mismatch' or 'void' }
  end
  if mode == 'look' then return { 'absent' } end
  local retired = receipt and receipt.retired or '-'
  local function retire(other)
    return retired ~= '-' and retired .. ',' .. other or other
  end
  if mode == 'once' then
    if why then return { 'unproven', why } end
    -- A transaction that the ACL refuses has not committed, so it leaves no receipt.
    local rejected = not fingerprint and last >= first
      and refuse_group(header.steps, first + 1, -header.steps[first], at)
    if rejected then return { 'ran', table.concat(rejected) } end
    return apply(store_receipt, store_receipt, supersedes and retire(receipt.caller:match('^[^.]*')) or retired)
  end
  -- 'void' blocks the id. 'fence' blocks only this call, and so does voiding a correction.
  local marker = compose('void', retired, '')
  if supersedes then
    marker = text:gsub(RECEIPT, 'v1 %1 %2 %3 %4 ' .. retire(call) .. '\n')
  elseif mode == 'fence' then
    marker = compose('open', retire(call), '')
  end
  local refused = refusal(store_receipt(marker)) or refusal(in_own_database(store_receipt, marker))
  return refused or (why and { 'unproven', why }) or { 'void' }
end

