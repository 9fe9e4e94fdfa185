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

-- Asks for keys that are missing from the slot of own_key. read is a command that the ACL allows on it.
local function refusal_if_migrating(read, own_key)
  local absent = own_key .. '\0'
  local probe = try('EXISTS', absent, absent .. '\0')
  local function is_migrating() return is_error(probe) and (probe.err:find('local key') or probe.err:find('rehash')) end
  if is_error(probe) and not is_migrating() then probe = try(read, absent) end
  return is_migrating() and { err = 'TRYAGAIN the slot is migrating' } or nil
end

