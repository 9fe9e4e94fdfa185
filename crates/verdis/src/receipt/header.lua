-- Every script that Verdis sends starts with this. ARGV[1] is a JSON header.
local header = cjson.decode(ARGV[1])
local try, unpack, type, format = redis.pcall, unpack, type, string.format

local function is_error(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- Always false before Redis 7, where a script cannot ask.
local function is_denied(...)
  if not redis.acl_check_cmd then return false end
  local answered, allowed = pcall(redis.acl_check_cmd, ...)
  return answered and not allowed
end

