-- Reads receipts, and lengthens the life of each that has less than ARGV[1] milliseconds left.
--
-- ARGV[n + 1] is the caller's number for KEYS[n]. Each receipt that exists is answered with that
-- number, its text and the time that it has left.
local ttl, found = tonumber(ARGV[1]), {}
for index, key in ipairs(KEYS) do
  local text, left = redis.call('GET', key), redis.call('PTTL', key)
  if text and left >= 0 and left < ttl then
    redis.call('PEXPIRE', key, ARGV[1])
    left = ttl
  end
  if text then found[#found + 1] = { tonumber(ARGV[index + 1]), text, left } end
end
return found
