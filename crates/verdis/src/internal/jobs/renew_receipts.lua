-- Reads receipts, and gives each at least header.ttl to live. Follows receipt/store.lua.
--
-- The answer has each receipt's text, or nil, and the milliseconds that it has left.
local found = {}
for index, key in ipairs(KEYS) do
  local text = read_receipt(key)
  if is_error(text) then return text end
  found[index] = { text, text and extend_receipt(key, text, header.ttl) or -1 }
end
return found
