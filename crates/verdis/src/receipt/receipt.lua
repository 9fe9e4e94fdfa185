-- Checks a receipt, runs commands and stores their replies, in one step. Follows steps.lua.
--
-- A call holds one or more units, each a command or a group with a receipt of its own. header.units has
-- six values for each, which units.lua names. KEYS[n] is the receipt of unit n, or a sequence's cursor.
-- In the mode 'audit' there are no receipts.
-- A unit's answer is { status, detail, caller }, and its replies alone stand for { 'ran', replies }.
-- The script raises no error of its own, so an error reply means that the server refused it before it ran.
local RECEIPT = '^v1 (%l+) (%S+) (%S+) (%d+) (%S+)\n'
local mode = header.mode

-- The unit in hand: its receipt, its steps, where their arguments start, and the fields of call.rs's Unit.
local key, first, last, at
local caller, fingerprint, is_clean, may_supersede, conditions

-- A new record with a plain TTL is written without these.
local loaded_records
local function records()
  loaded_records = loaded_records or load_records()
  return loaded_records
end

local function refusal(reply)
  return is_error(reply) and { 'refused', error_text(reply) }
end

local function use_database(number)
  return header.db ~= 0 and refusal(try('SELECT', number))
end

local time = mode ~= 'audit' and try('TIME')
local now = time and not is_error(time) and time[1] * 1000 + math.floor(time[2] / 1000)
local stamp = format(' %d ', now or 0)
-- A receipt outlives every copy of the request, whatever the two clocks think.
local ttl = format('%d', math.max(header.ttl, now and header.deadline and header.deadline - now + 1 or 0))

local function find_doubt()
  if now and header.deadline and now >= header.deadline then return 'expired' end
  if header.again and not (now and header.deadline) then return 'unverifiable' end
  local is_late = now and header.check_after and now >= header.check_after
  if not (header.again or is_late) then return nil end
  local function info(section, name)
    local text = header.evicted and try('INFO', section)
    return type(text) == 'string' and text:match('\n' .. name .. ':([^\r]*)')
  end
  if header.lasts == 'must' and not (info('memory', 'maxmemory_policy') or ''):find('^allkeys') then return nil end
  local run_id, evicted = info('server', 'run_id'), info('stats', 'evicted_keys')
  if not (run_id and evicted) then return not header.never_evicts and 'unverifiable' or nil end
  if header.evicted[run_id] then return header.evicted[run_id] ~= evicted and 'evicted' or nil end
  -- The server has restarted or failed over, so its eviction count cannot be compared. It has both the
  -- receipt and the writes, or neither, unless it or the earlier server can evict.
  if header.never_evicts then return nil end
  local evicts = info('memory', 'maxmemory') ~= '0' and info('memory', 'maxmemory_policy') ~= 'noeviction'
  return (evicts or header.evicts) and 'evicted' or nil
end

-- Why the absence of a receipt would prove nothing, or nil if it is proof.
local known_doubt
local function doubt()
  known_doubt = known_doubt or { find_doubt() }
  return known_doubt[1]
end

local function parse(text)
  local _, head, state, digest, writer, _, retired = text:find(RECEIPT)
  return head and {
    state = state, fingerprint = digest, caller = writer, retired = retired,
    replies = text:sub(head + 1),
  }
end

local function compose(state, retired, replies)
  return 'v1 ' .. state .. ' ' .. (fingerprint or '-') .. ' ' .. caller .. stamp .. retired .. '\n' .. replies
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

-- Runs the unit, whose marker is written, and stores its replies. store_copy writes in the unit's database.
local function run_and_store(store, store_copy, retired)
  local failed = use_database(header.db)
  if failed then return failed end
  local replies, succeeded = run_steps(first, last, at, record_write)
  local whole = replies[2] and table.concat(replies) or replies[1] or ''
  local state = succeeded == 0 and is_clean and 'failed' or 'done'
  local text = compose(state, retired, conditions .. bounded(replies, whole))
  if store_copy and header.db ~= 0 then store_copy(text) end
  use_database(0)
  store(text)
  return { 'ran', whole }
end

-- The marker goes first: if it cannot be written, nothing may happen.
local function apply(store, store_copy, retired)
  local function mark() return store(compose('started', retired, '')) end
  return refusal(early_refusal('GET', key) or write_first(mark, first, last, at))
    or run_and_store(store, store_copy, retired)
end

-- Calls step() in the unit's database, from database 0.
local function in_own_database(step, ...)
  if header.db == 0 or use_database(header.db) then return false end
  local result = step(...)
  use_database(0)
  return result
end

local function repeat_answer(receipt)
  if receipt.state == 'started' then return { 'interrupted' } end
  return { 'found', receipt.replies, receipt.caller }
end

