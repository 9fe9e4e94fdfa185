-- Checks a receipt, runs commands and stores their replies, in one step. Follows commands.lua.
--
-- KEYS[1] is the receipt, or a sequence's cursor, unless header.mode is 'audit'.
-- The answer is { status, detail, caller }. The script raises no error of its own, so an error
-- reply means that the server refused it before it ran.
local RECEIPT = '^v1 (%l+) (%S+) (%S+) (%d+) (%S+)\n'
local key, mode = KEYS[1], header.mode
local caller = header.call and header.call .. '.' .. header.attempt

local function refusal(reply)
  return is_error(reply) and { 'refused', error_text(reply) }
end

local function use_database(number)
  return header.db ~= 0 and refusal(try('SELECT', number))
end

local function audit_refusal()
  -- This write always fails. Its error shows whether the server takes writes, before any has run.
  local trail = header.audit.first_key <= header.audit.last_key and KEYS[header.audit.first_key]
  local probed = trail and refusal(try('XADD', trail, '0-0', 'v', '1'))
  if probed and not probed[2]:find('^ERR') then return probed end
  for index = header.audit.first_key, header.audit.last_key do
    local refused = refusal(try('XLEN', KEYS[index]))
    if refused then return refused end
    if is_denied('XADD', KEYS[index], '*', 'v', '1') or is_denied('PEXPIRE', KEYS[index], '1') then
      return { 'refused', 'NOPERM this user may not write the audit trail' }
    end
  end
end

local function audit(number, at)
  local settings = header.audit
  local record = settings.records[number]
  for index = 2, #record do
    local stream = KEYS[settings.first_key + record[index]]
    try('XADD', stream, 'MAXLEN', settings.length, '*',
      'v', '1', 'actor', settings.actor, 'op', record[1], 'command', ARGV[at]:upper())
    try('PEXPIRE', stream, settings.ttl)
  end
end

local refused = header.audit and audit_refusal()
if refused then return refused end
if mode == 'audit' then
  return { 'ran', table.concat((run_commands(header.steps, 2, audit))) }
end

local time = try('TIME')
local now = not is_error(time) and time[1] * 1000 + math.floor(time[2] / 1000)
-- A receipt outlives every copy of the request, whatever the two clocks think.
local ttl = format('%d', math.max(header.ttl, now and header.deadline and header.deadline - now + 1 or 0))

local function info(section, name)
  local text = try('INFO', section)
  return type(text) == 'string' and text:match('\n' .. name .. ':([^\r]*)')
end

-- Why the absence of a receipt would prove nothing, or nil if it is proof.
local function doubt()
  if now and header.deadline and now >= header.deadline then return 'expired' end
  if header.again and not (now and header.deadline) then return 'unverifiable' end
  local is_late = now and header.check_after and now >= header.check_after
  if header.never_evicts or not (header.again or is_late) then return nil end
  local run_id, evicted = info('server', 'run_id'), info('stats', 'evicted_keys')
  if not (run_id and evicted and header.evicted) then return 'unverifiable' end
  if header.evicted[run_id] then return header.evicted[run_id] ~= evicted and 'evicted' or nil end
  -- Another process: it has both the receipt and the effects or neither, unless it evicts.
  local evicts = info('memory', 'maxmemory') ~= '0' and info('memory', 'maxmemory_policy') ~= 'noeviction'
  return (evicts or header.evicts) and 'evicted' or nil
end

local function parse(text)
  local _, head, state, fingerprint, writer, _, retired = text:find(RECEIPT)
  return head and {
    state = state, fingerprint = fingerprint, caller = writer, retired = retired,
    replies = text:sub(head + 1),
  }
end

local function compose(state, retired, replies)
  local head = format('v1 %s %s %s %d %s\n', state, header.fingerprint or '-', caller, now or 0, retired)
  return head .. replies
end

-- Over the limit, long replies give way to a mark. Errors keep their start, for the verdict.
local function bounded(replies, whole)
  if #whole <= header.max_bytes then return whole end
  local kept, room = {}, header.max_bytes
  for index, reply in ipairs(replies) do
    if #reply > 64 and #reply > room then
      local kind = reply:sub(1, 1)
      reply = kind == '-' and reply:sub(1, 62) .. '\r\n' or kind == '!' and reply or NOT_KEPT
    end
    kept[index], room = reply, room - #reply
  end
  return table.concat(kept)
end

-- The marker goes first: if it cannot be written, nothing may happen.
local function apply(store, retired)
  local failed = refusal(store(compose('started', retired, ''))) or use_database(header.db)
  if failed then return failed end
  local replies, succeeded = run_commands(header.steps, 2, header.audit and audit)
  local whole = table.concat(replies)
  use_database(0)
  local state = succeeded == 0 and header.clean and 'failed' or 'done'
  store(compose(state, retired, bounded(replies, whole)))
  return { 'ran', whole }
end

local function outlive_request()
  local left = try('PTTL', key)
  if type(left) == 'number' and left >= 0 and left < tonumber(ttl) then try('PEXPIRE', key, ttl) end
end

local function repeat_answer(receipt)
  if header.again then outlive_request() end
  -- WAIT covers only what this connection wrote.
  if header.touch then
    local left = try('PTTL', key)
    if type(left) == 'number' and left > 0 then try('PEXPIRE', key, left + 1) end
  end
  if receipt.state == 'started' then return { 'interrupted' } end
  return { 'found', receipt.replies, receipt.caller }
end

