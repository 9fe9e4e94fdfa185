-- Sets fields of a job's cursor, unless it has moved since it was read.
--
-- KEYS[1] is the cursor. ARGV[1] is the position that it must have, 'missing', or 'any' if it only
-- has to exist. ARGV[2] is its lifetime in milliseconds, and the rest are fields and values.
local position = redis.pcall('HGET', KEYS[1], 'position')
if type(position) == 'table' then return position end
if ARGV[1] ~= (position or 'missing') and not (position and ARGV[1] == 'any') then return 0 end
-- After any write, even a full server takes the next. A job may be there to free memory.
redis.pcall('HDEL', KEYS[1], '')
local stored = redis.pcall('HSET', KEYS[1], unpack(ARGV, 3))
if type(stored) == 'table' then return stored end
return redis.pcall('PEXPIRE', KEYS[1], ARGV[2])
