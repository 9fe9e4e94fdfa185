-- Renews the lifetime of a key of a replay that is no job. Follows receipt/lifetime.lua.
--
-- The hashes can have millions of fields, so they go by the index even where fields can have TTLs.
local function renew(key)
  local lifetimes = header.lasts and load_lifetimes()
  local has_deadline = lifetimes and not is_error(lifetimes.set_deadline(key, header.ttl))
  if has_deadline then lifetimes.remove_overdue('32') end
  -- Without a deadline, a killed run leaves the key behind. But with a TTL, entries could apply twice.
  if header.lasts == 'must' then return try('PERSIST', key) end
  if not has_deadline or is_error(try('PERSIST', key)) then try('PEXPIRE', key, header.ttl) end
end

