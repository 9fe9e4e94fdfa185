-- Sets fields of a job's cursor, unless it has moved since it was read. Follows receipt/records.lua.
--
-- KEYS[1] is the cursor. ARGV[2] is the position that it must have, 'missing', or 'any' if it only
-- has to exist. The rest are fields and values.
local records, key = load_records(), KEYS[1]
local position = try('HGET', key, 'position')
if is_error(position) then return position end
if ARGV[2] ~= (position or 'missing') and not (position and ARGV[2] == 'any') then return 0 end
-- After any write, even a full server takes the next. A job may be there to free memory.
try('HDEL', key, '')
local stored = records.prepare_lifetime(key, header.ttl) or try('HSET', key, unpack(ARGV, 3))
if is_error(stored) then return stored end
return records.renew_hash(key, header.ttl)
