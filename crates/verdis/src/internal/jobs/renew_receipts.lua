-- Reads receipts, and gives each at least header.ttl to live. Follows receipt/records.lua.
--
-- The answer has each receipt's text, or nil, and the milliseconds that it has left.
local records, found = load_records(), {}
for index, key in ipairs(KEYS) do
  local text = records.read(key)
  if is_error(text) then return text end
  found[index] = { text, text and records.extend(key, text, header.ttl) or -1 }
end
return found
