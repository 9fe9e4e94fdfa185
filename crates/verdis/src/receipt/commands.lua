-- Runs commands and encodes their replies. Follows header.lua.
--
-- header.steps says how the arguments after the header divide:
--   n > 0   a command of n arguments
--   n = 0   one argument: the finished reply of a command that must not run
--   n < 0   the next -n steps are a group, which the ACL allows whole or not at all
-- A command named EVAL is the user's own script. header.scripts is set if there is one.
-- All of this runs on every call, so tables are made only where they are needed.
local NOT_KEPT, NOT_RUN = '#f\r\n', '_\r\n'
local EXACT = 2 ^ 53
local DENIED = 'NOPERM this user may not run this command on these keys'

-- The server's OOM error, once it has refused a write for lack of memory.
local full

local function error_text(reply)
  local text = reply.err:gsub('[\r\n]', ' ')
  -- Redis 6.2 puts the script's line before an error, and before that error's own code.
  text = text:gsub('^@user_script: ?%d+: %-', ''):gsub('^@user_script: ?%d+: ', 'ERR ')
  -- Servers reword some errors inside a script; these are the words used outside one.
  local reworded = {
    { '[Uu]nknown %a* ?command called from', 'ERR unknown command' },
    { 'Wrong number of args calling', 'ERR wrong number of arguments' },
    { 'The user executing the script', DENIED },
  }
  for _, pair in ipairs(reworded) do
    if text:find(pair[1]) then return pair[2] end
  end
  return (text:gsub('^ERR ACL failure in script:', 'NOPERM'))
end

-- An error if the server would turn these commands away, but would not tell a script so in time.
-- own_key is one of Verdis's keys, and read a command that the ACL allows on such keys.
local function early_refusal(read, own_key)
  -- While a slot migrates, a key that one command removes is refused to the next.
  local refused = header.removes_keys and refusal_if_migrating(read, own_key)
  if refused then return refused end
  if header.min_replicas then
    -- Before Redis 7, scripts ignore min-replicas-to-write. 0 says that it was off when the client looked.
    local text = try('INFO', 'replication')
    local good = type(text) == 'string' and text:match('min_slaves_good_slaves:(%d+)')
    if good and (header.min_replicas == 0 or tonumber(good) < header.min_replicas) then
      return { err = 'NOREPLICAS Not enough good replicas to write.' }
    end
  end
end

-- Whether the server gives a command this flag. True if it will not say.
local function has_flag(flag, name, word)
  local entry = try('COMMAND', 'INFO', name)
  if is_error(entry) then return true end
  entry = entry[1]
  if entry and word and entry[10] and entry[10][1] then entry = try('COMMAND', 'INFO', name .. '|' .. word)[1] end
  for _, own in ipairs(entry and entry[3] or {}) do
    if own.ok == flag then return true end
  end
  return false
end

-- Whether a full server would take every command of these steps, the first of which is at ARGV[at].
local function needs_no_memory(first, last, at)
  for step = first, last do
    local size = header.steps[step]
    local is_script = size > 0 and ARGV[at] == 'EVAL'
    if size > 0 and not is_script and has_flag('denyoom', ARGV[at], ARGV[at + 1]) then return false end
    at = at + (size == 0 and 1 or math.max(size, 0))
  end
  return true
end

-- Calls write(), the script's first write, which a full server refuses. If none of the given steps needs
-- memory, as with DEL, that refusal is avoided: the server checks memory only until a script has tried a
-- write, so try a PEXPIRE that always fails, and then call write() again.
local function write_first(write, first, last, at)
  local reply = full or write()
  if not (is_error(reply) and error_text(reply):find('^OOM')) then return reply end
  full = { err = error_text(reply) }
  if not needs_no_memory(first, last, at) then return full end
  try('PEXPIRE', KEYS[1], 'never')
  return write()
end

-- As RESP2. Returns nil if the reply holds a number that Lua has rounded.
local function encode(reply)
  local kind = type(reply)
  if kind == 'string' then return '$' .. #reply .. '\r\n' .. reply .. '\r\n' end
  if kind == 'number' then
    return reply < EXACT and reply > -EXACT and format(':%d\r\n', reply) or nil
  end
  if kind ~= 'table' then return '$-1\r\n' end
  if reply.ok then return '+' .. reply.ok .. '\r\n' end
  if reply.err then return '-' .. error_text(reply) .. '\r\n' end
  local parts = { '*' .. #reply .. '\r\n' }
  for index = 1, #reply do
    parts[index + 1] = encode(reply[index])
    if not parts[index + 1] then return nil end
  end
  return table.concat(parts)
end

-- A counter's exact value is still on the server, as text.
local function read_back(at)
  local readers = { INCR = 'GET', INCRBY = 'GET', DECR = 'GET', DECRBY = 'GET', HINCRBY = 'HGET' }
  local reader = readers[ARGV[at]:upper()]
  local text = reader and try(reader, unpack(ARGV, at + 1, reader == 'GET' and at + 1 or at + 2))
  return type(text) == 'string' and ':' .. text .. '\r\n' or NOT_KEPT
end

-- The replies of a group that the ACL refuses in part, or nil if it may run.
local function refuse_group(steps, first, count, at)
  local replies, refused = {}, false
  for index = 1, count do
    local size = steps[first + index - 1]
    local denied = is_denied(unpack(ARGV, at, at + size - 1))
    replies[index] = denied and format('!%d\r\n%s\r\n', #DENIED, DENIED) or NOT_RUN
    refused = refused or denied
    at = at + size
  end
  return refused and replies
end
