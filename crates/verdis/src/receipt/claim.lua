-- One step of the search for an id's receipt on a Cluster. Follows records.lua, and claim.rs has the rules.
--
-- KEYS[1] is one of the id's names. The answer is the text that was there, and its milliseconds left.
--   claim  Writes ARGV[2], a pointer, unless the name has a pointer or a receipt that counts.
--   copy   Writes ARGV[2], another slot's receipt, unless this slot's own counts.
--   renew  Only gives what is there the lifetime header.ttl.
local records, key, mode = load_records(), KEYS[1], header.mode
local text = records.read(key)
if is_error(text) then return text end
local state = text and text:match('^v1 (%l+) ')
local left, written = text and records.time_left(key) or -1, nil

if mode ~= 'renew' and (not text or state == 'open' or state == 'failed' and header.takes_failed) then
  -- After any write, even a full server takes the next.
  if header.needs_no_memory then try('PEXPIRE', key, 'never') end
  written = records.write(key, ARGV[2], header.ttl)
elseif text and (mode == 'renew' or mode == 'claim' and not state) then
  left = records.extend(key, text, header.ttl)
end
if header.lasts then records.remove_overdue('32') end
return is_error(written) and written or { text, left }
