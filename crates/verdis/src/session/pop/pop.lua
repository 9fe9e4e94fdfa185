-- Takes an element without blocking, or puts one back. `command.rs` writes its arguments.
--
-- KEYS are the pop's own, and then the held list if it is used. A waiting BLMOVE moves an element into that.
local try, mode, held = redis.pcall, ARGV[1], ARGV[3]
-- Which key the held element is from, and for how many ms the held list is then closed.
local origin, lifetime = tonumber(ARGV[4]), ARGV[5]
local kind, side, count = ARGV[6], ARGV[7], ARGV[8]
local last = kind == 'move' and 1 or KEYS[#KEYS] == held and #KEYS - 1 or #KEYS

local function is_error(reply)
  return type(reply) == 'table' and reply.err ~= nil
end

-- Redis 6.2 puts the script's line before an error's code, which would hide a refusal such as READONLY.
local function refusal(reply)
  return { err = (reply.err:gsub('^@user_script: ?%d+: %-', '')) }
end

-- A full server refuses a script only its first write, and this one counts as a write although it fails.
local function despite_memory(...)
  local reply = try(...)
  if not (is_error(reply) and reply.err:find('^%-?OOM')) then return reply end
  try('PEXPIRE', held, 'never')
  return try(...)
end

-- Where a key with a TTL can be evicted, the session has its deadline in this index. See receipt/lifetime.lua.
local function set_deadline()
  local index = held:gsub('^(.*)session:(.-)held:%x+$', '%1expiry:%2')
  local time = try('PTTL', index) == -1 and try('TIME')
  if not time or is_error(time) then return false end
  return not is_error(try('ZADD', index, string.format('%d', (time[1] + 1) * 1000 + lifetime), held))
end

-- As a hash, it gives WRONGTYPE to a BLMOVE that was left on a dead link. The element goes to the next waiter.
local function close()
  despite_memory('HSET', held, 'closed', '')
  local has_field_ttl = not is_error(try('HPEXPIRE', held, lifetime, 'FIELDS', '1', 'closed'))
  if not (has_field_ttl or set_deadline()) then try('PEXPIRE', held, lifetime) end
end

local function is_closed()
  return type(try('HGET', held, 'closed')) == 'string'
end

local moved = origin and despite_memory('LMOVE', held, KEYS[origin], 'LEFT', side)
if is_error(moved) and not is_closed() then return refusal(moved) end

if mode == 'verdis-put-back' then
  for at = is_closed() and 0 or #ARGV, 9, kind == 'zset' and -2 or -1 do
    local reply
    if kind == 'zset' then
      reply = despite_memory('ZADD', KEYS[1], 'NX', ARGV[at], ARGV[at - 1])
    else
      -- A moved element goes back only if nobody has taken it from there.
      reply = kind ~= 'move' or try('LREM', KEYS[2], count == 'LEFT' and 1 or -1, ARGV[at])
      if reply == true or reply == 1 then
        reply = despite_memory(side == 'LEFT' and 'LPUSH' or 'RPUSH', KEYS[1], ARGV[at])
      end
    end
    if is_error(reply) then return refusal(reply) end
  end
  close()
  return 1
end

if lifetime ~= '' then close() end

-- The answer: whether the held list may be used, which key gave something, what it gave, and whether it has more.
local stage, may_hold = ARGV[9], 1
if stage == 'new' then
  local is_known, is_allowed = pcall(redis.acl_check_cmd, ARGV[2], unpack(ARGV, 10))
  if is_known and not is_allowed then return { err = 'NOPERM' } end
  -- While a slot migrates, any key that is missing is refused.
  local tried = despite_memory('LMOVE', held, held, 'LEFT', 'LEFT')
  may_hold = is_error(tried) and not (tried.err:find('local key') or tried.err:find('rehash')) and 0 or 1
end

if kind == 'stream' then
  local entries, last_ids = try('XREADGROUP', unpack(ARGV, 10, 9 + tonumber(count))), {}
  if entries then return is_error(entries) and entries or { may_hold, 1, entries, 1 } end
  for index = 1, last do
    local newest = try('XREVRANGE', KEYS[index], '+', '-', 'COUNT', '1')
    if is_error(newest) then return { may_hold, 0 } end
    last_ids[index] = newest[1] and newest[1][1] or '0-0'
  end
  return { may_hold, 0, last_ids }
end

local length = kind == 'zset' and 'ZCARD' or 'LLEN'
-- If all keys were empty before, the server too would have served the one that got an element first.
for index = stage == 'waited' and type(moved) == 'string' and origin or 1, last do
  local key = KEYS[index]
  local reply
  if kind == 'move' and (side ~= 'RIGHT' or count ~= 'LEFT') then
    reply = try('LMOVE', key, KEYS[2], side, count)
  elseif kind == 'move' then
    reply = try('RPOPLPUSH', key, KEYS[2])
  else
    local name = kind == 'zset' and 'ZPOP' .. side or side:sub(1, 1) .. 'POP'
    if count == '' then reply = try(name, key) else reply = try(name, key, count) end
  end
  if is_error(reply) then
    -- A pop that is already waiting passes over a key that has got another type.
    if stage ~= 'waited' or not reply.err:find('WRONGTYPE') or not is_error(try(length, key)) then return reply end
  elseif reply and (type(reply) == 'string' or reply[1]) then
    return { may_hold, index, reply, try(length, key) == 0 and 0 or 1 }
  end
end
return { may_hold, 0 }
