-- Runs one call of a session, once. Follows receipt/lifetime.lua and receipt/user_script.lua.
--
-- KEYS[1] is the session: a hash whose 'position' is the number of the last call that applied. A call
-- applies only if that is header.previous, and keeps its replies in header.field for a resend.
-- The answer is { status, ... }. The script raises no error of its own, so an error reply means that
-- the server refused it before it ran a command.
local key, steps = KEYS[1], header.steps
local MAX_KEPT_BYTES = 4 * 1024 * 1024

local function refusal(reply)
  return is_error(reply) and { 'refused', error_text(reply) }
end

-- header.way is set if the key has no TTL of its own. HSET takes a field's TTL away, so with 'fields'
-- every call renews.
local function renew()
  if header.way == 'index' then return load_lifetimes().set_deadline(key, header.ttl) end
  if not header.way then return try('PEXPIRE', key, header.ttl) end
  return try('HPEXPIRE', key, header.ttl, 'FIELDS', '3', 'format', 'position', header.field or '')
end

-- A closed key takes no late call, and still shows which calls have applied.
local function close(old)
  local position = try('HGET', old, 'position')
  if type(position) ~= 'string' then return position end
  local written = write_first(function() return try('HSET', old, 'closed', position) end, 1, 0, 2)
  if is_error(written) then return written end
  if load_lifetimes().has_field_ttls(old) then try('HPEXPIRE', old, header.ttl, 'FIELDS', '1', 'closed') end
  return try('HDEL', old, 'position')
end

local function info(...)
  local text = not is_denied('INFO') and try('INFO', ...)
  return type(text) == 'string' and text or ''
end

-- A server that has copied no data and cannot have evicted the key says which run this is, how old,
-- and whether it started empty. If an earlier run made the key, no call with it has been kept.
local function gone()
  local text = info()
  local function has(line) return text:find('\n' .. line .. '\r', 1, true) end
  -- A Cluster's node that started empty may since have imported a slot whose key another node evicted.
  local is_empty = has('rdb_last_load_keys_loaded:0') and has('aof_enabled:0') and has('evicted_keys:0')
    and has('cluster_enabled:0')
  local keeps_keys = has('maxmemory:0') or has('maxmemory_policy:noeviction')
  -- The last element tells a 'check' that the server cannot have evicted the key.
  local lasts = (keeps_keys or header.way and text:find('y:volatile')) and 1
  if not ((is_empty or keeps_keys) and has('total_net_repl_input_bytes:0')) then
    return { 'gone', false, false, 0, lasts }
  end
  local uptime = tonumber(text:match('uptime_in_seconds:(%d+)'))
  return { 'gone', text:match('run_id:(%x+)'), uptime, is_empty and 1 or 0, lasts }
end

local function kept_replies()
  local kept = try('HGET', key, header.field)
  if type(kept) ~= 'string' then return { 'interrupted' } end
  local number, replies = cmsgpack.unpack(kept)
  if number ~= header.number then return { 'interrupted' } end
  -- A WAIT covers only what its own connection has written.
  write_first(function() return try('HSET', key, 'seen', '') end, 1, 0, 2)
  try('HDEL', key, 'seen')
  if type(replies) ~= 'table' then replies = { 'ran', replies } end
  if replies[1] == 'ran' then replies[1] = 'found' end
  return replies
end

-- Only this makes the key. So a call that finds the key can trust it, however late the call comes.
if header.mode == 'open' then
  local function create() return try('HSET', key, 'format', '1', 'position', '0') end
  local refused = refusal(try('HGET', key, 'position')) or refusal(try('PEXPIRE', key, header.ttl))
    or refusal(write_first(create, 1, 0, 2))
  if refused then return refused end
  local lifetimes, policy = load_lifetimes(), info('memory'):match('maxmemory_policy:(%l+)')
  if (policy or 'volatile') == 'volatile' and lifetimes.has_field_ttls(key) then
    header.way = 'fields'
  elseif policy == 'volatile' and not is_error(lifetimes.set_deadline(key, header.ttl)) then
    header.way = 'index'
  end
  renew()
  if header.way then lifetimes.remove_overdue('32') end
  if not redis.acl_check_cmd then try('HSET', key, 'gate', '') end
  if KEYS[2] then close(KEYS[2]) end
  return { 'opened', redis.acl_check_cmd and 0 or 1, info('server'):match('run_id:(%x+)') or false, header.way }
end

-- 'settle' closes the key, and tells whether a call has applied. 'check' tells whether the server still
-- has a call, and writes so that a WAIT covers it. Both answer a refusal with its error.
if header.mode == 'settle' or header.mode == 'check' then
  local selected = header.db and try('SELECT', header.db)
  local closed = not is_error(selected) and header.mode == 'settle' and close(key)
  local last = try('HGET', key, 'position') or try('HGET', key, 'closed')
  local failure = is_error(selected) and selected or is_error(closed) and closed or is_error(last) and last
  if failure then return { err = error_text(failure) } end
  if not last then return gone() end
  if tonumber(last) < tonumber(header.number) then return { 'gap', last } end
  if header.mode == 'settle' then return kept_replies() end
  local function touch() return try('HSET', key, 'format', '1') end
  local touched = header.way and write_first(touch, 1, 0, 2)
  if not is_error(touched) then touched = renew() end
  return is_error(touched) and { err = error_text(touched) } or { 'kept' }
end

-- A script that the short cut has run is past all checks.
local has_run = header.scripts and outcome
local position = not has_run and try('HGET', key, 'position')
if not has_run and position ~= header.previous then
  if type(position) ~= 'string' then return refusal(position) or gone() end
  if tonumber(position) < tonumber(header.number) then return { 'gap', position } end
  return kept_replies()
end

if header.mode == 'look' then return { 'absent' } end

-- Before Redis 7, scripts ignore min-replicas-to-write. So a plain HDEL of 'gate' comes before each call.
-- If the field is still there and that guard is on, the guard has refused the HDEL.
if header.gated and try('HGET', key, 'gate') then header.min_replicas = math.huge end

local function advance(...)
  if header.gated then return try('HSET', key, 'position', header.number, 'gate', '', ...) end
  return try('HSET', key, 'position', header.number, ...)
end

-- The position moves first: if it cannot be written, nothing may happen. But after a write, SCRIPT KILL
-- no longer works. So for a lone script it moves last. Once that script has written, only the ACL can refuse.
-- And it must be possible to undo its SELECT, or the position would be written in another database.
header.lone = has_run or header.lone and may_select
local refused = early_refusal('HLEN', key)
if header.lone then
  refused = refused or is_denied('HSET', key, '', '') and { err = DENIED }
else
  refused = refused or write_first(advance, 1, 0, 2)
end
if is_error(refused) and not has_run then return refusal(refused) end

-- Replies go back as Lua values, which the server encodes. One that would suffer from that is
-- encoded here, and marked.
local function marked(mark, text)
  return { { ok = mark }, text }
end

local function is_refused_for_memory(at)
  return full and ARGV[at] ~= 'EVAL' and has_flag('denyoom', ARGV[at], ARGV[at + 1])
end

-- As MULTI would while it queues: the error or false per command, if there is any error.
local function queue_errors(first, count, at)
  local errors, has_error = {}, false
  for index = 1, count do
    local size = steps[first + index - 1]
    errors[index] = is_denied(unpack(ARGV, at, at + size - 1)) and DENIED
      or is_refused_for_memory(at) and full.err or false
    has_error, at = has_error or errors[index], at + size
  end
  return has_error and errors
end

local function run_with_care(step, at, size)
  if is_refused_for_memory(at) then return full end
  if has_run then return marked('verdis', encode_result(outcome.succeeded, outcome.result, outcome.line)) end
  if ARGV[at] == 'EVAL' then
    local text, value = run_script(at, size, is_plain)
    return text and marked('verdis', text) or value
  end
  if not (header.in_resp3 and header.in_resp3[tostring(step)]) then return try(unpack(ARGV, at, at + size - 1)) end
  redis.setresp(3)
  local reply = try(unpack(ARGV, at, at + size - 1))
  redis.setresp(2)
  if is_error(reply) then return reply end
  local is_exact, text = pcall(encode_value, reply, true, 0)
  return marked('verdis', is_exact and text)
end

-- A fence takes the number of a commit whose WATCH is lost, and runs nothing.
local replies, count, at = { header.mode == 'fence' and 'void' or 'ran' }, 1, 2
local needs_care, errors, errors_start = full or header.scripts, nil, 0
for step = 1, #steps do
  local size = steps[step]
  if size < 0 then
    errors, errors_start = queue_errors(step + 1, -size, at), count
  else
    count = count + 1
    local reply
    if errors and errors[count - errors_start] ~= nil then
      reply = marked('verdis-refused', errors[count - errors_start])
    elseif needs_care then
      reply = run_with_care(step, at, size)
    else
      reply = try(unpack(ARGV, at, at + size - 1))
    end
    local kind = type(reply)
    if kind == 'number' then
      if reply >= EXACT or reply <= -EXACT then
        local text = read_back(at)
        reply = marked('verdis', text ~= NOT_KEPT and text)
      end
    elseif kind == 'table' and reply.err then
      reply = { err = error_text(reply) }
    elseif kind == 'table' and type(reply[1]) == 'number' and math.abs(reply[1]) >= EXACT then
      local value = ARGV[at]:upper() == 'INCREX' and math.abs(reply[2]) < EXACT and try('GET', ARGV[at + 1])
      reply = marked('verdis', type(value) == 'string' and '*2\r\n:' .. value .. format('\r\n:%d\r\n', reply[2]))
    end
    replies[count], at = reply, at + size
  end
end

local kept = cmsgpack.pack(header.number, replies)
-- A pop's reply is the only copy of its element.
local function is_pop()
  for _, word in ipairs(ARGV) do
    if word == 'verdis-pop' then return true end
  end
end
if #kept > MAX_KEPT_BYTES and not is_pop() then
  local short, room = { replies[1] }, MAX_KEPT_BYTES
  for index = 2, count do
    local bytes = #cmsgpack.pack(replies[index])
    local fits = bytes <= 512 or bytes <= room
    short[index], room = replies[index], room - (fits and bytes or 0)
    if not fits then short[index] = marked('verdis', false) end
  end
  kept = cmsgpack.pack(header.number, short)
end
-- The call itself may have removed the key, and a new one without a lifetime must not stay.
if header.lone then
  local added = write_first(function() return advance(header.field, kept) end, 1, 0, 2)
  if is_error(added) then return { 'unrecorded', error_text(added), replies[2] } end
  if added > 1 and not try('HGET', key, 'format') then try('HDEL', key, 'position', 'gate', header.field) end
elseif try('HSET', key, header.field, kept) == 1 and not try('HGET', key, 'position') then
  try('HDEL', key, header.field)
end
if header.ttl then renew() end
if header.ttl and header.way == 'index' then load_lifetimes().remove_overdue('32') end
if header.clear then try('HDEL', key, unpack(header.clear)) end
return replies
