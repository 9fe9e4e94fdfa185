-- Runs commands and encodes their replies as RESP2. Shared by every script that Verdis sends.
--
-- ARGV[1] is a JSON header. header.steps says how the arguments behind it divide:
--   n > 0   a command of n arguments
--   n = 0   one argument: the finished reply of a command that must not run
--   n < 0   the next -n steps are a group, which the ACL allows whole or not at all
-- All of this runs on every call, so tables are made only where they are needed.
local header = cjson.decode(ARGV[1])
local try, unpack, type, format = redis.pcall, unpack, type, string.format

local NOT_KEPT, NOT_RUN = '#f\r\n', '_\r\n'
local EXACT = 2 ^ 53
local DENIED = 'NOPERM this user may not run this command on these keys'

local function is_error(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

local function error_text(reply)
  local text = reply.err:gsub('[\r\n]', ' ')
  -- Redis 6.2 puts the script's line before an error, and before that error's own code.
  text = text:gsub('^@user_script: ?%d+: %-', ''):gsub('^@user_script: ?%d+: ', 'ERR ')
  -- Servers reword some errors inside a script; these are the words used outside one.
  local reworded = {
    { '[Uu]nknown %a* ?command called from', 'ERR unknown command' },
    { 'Wrong number of args calling', 'ERR wrong number of arguments' },
    { 'The user executing the script', DENIED },
    { 'ACL failure in script', DENIED },
  }
  for _, pair in ipairs(reworded) do
    if text:find(pair[1]) then return pair[2] end
  end
  return text
end

-- Returns nil if the reply holds a number that Lua has rounded.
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

local function is_denied(...)
  if not redis.acl_check_cmd then return false end
  local answered, allowed = pcall(redis.acl_check_cmd, ...)
  return answered and not allowed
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

-- Returns the encoded replies and the number of commands that succeeded.
-- after_success(n, at) is called for the nth command, whose name is ARGV[at].
local function run_commands(steps, at, after_success)
  local replies, count, succeeded = {}, 0, 0
  local refusals, refusals_start
  -- Most replies are OK or a small count, and formatting costs more than looking up.
  local numbers = {}
  for step = 1, #steps do
    local size = steps[step]
    if size < 0 then
      refusals, refusals_start = refuse_group(steps, step + 1, -size, at), count
    else
      count = count + 1
      if size == 0 then
        replies[count], size = ARGV[at], 1
      elseif refusals and refusals[count - refusals_start] then
        replies[count] = refusals[count - refusals_start]
      else
        local reply = try(unpack(ARGV, at, at + size - 1))
        local text, failed = numbers[reply], false
        if not text then
          local kind = type(reply)
          text = kind == 'table' and reply.ok == 'OK' and '+OK\r\n' or encode(reply)
          if kind == 'number' then numbers[reply] = text end
          failed = kind == 'table' and reply.err
        end
        replies[count] = text or read_back(at)
        if not failed then
          succeeded = succeeded + 1
          if after_success then after_success(count, at) end
        end
      end
      at = at + size
    end
  end
  return replies, succeeded
end
