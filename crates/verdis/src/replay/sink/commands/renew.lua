-- Renews the lifetime of a key of a replay that is no job. Follows receipt/lifetime.lua.
--
-- The hashes can have millions of fields, so they go by the index even where fields can have TTLs.
local function renew(key)
  if header.lasts and not is_error(set_deadline(key, header.ttl)) then return remove_overdue('32') end
  try('PEXPIRE', key, header.ttl)
end

