-- Holds a consumer's filter against its group's. Follows receipt/commands.lua.
--
-- KEYS[1] is the group's record. KEYS[2] is its stream, if the group was missing at the last look.
-- Answers the record as it is afterwards: { format, filter, checked }.
local record, stream = KEYS[1], KEYS[2]

local function has_group()
  local reply = try('XPENDING', stream, header.group, '-', '+', 1)
  return not (is_error(reply) and error_text(reply):find('^NOGROUP'))
end

local function read()
  return try('HMGET', record, 'format', 'filter', 'checked')
end

local found = read()
if is_error(found) then return { err = error_text(found) } end
if found[1] and found[1] ~= '1' then return found end
local is_own, written = found[2] == header.filter, nil

if header.step == 'withdraw' then
  if is_own and found[3] ~= '1' then written = try('HDEL', record, 'format', 'filter', 'checked') end
elseif header.step == 'confirm' and is_own then
  written = try('HSET', record, 'checked', '1')
-- A record that has outlived its group binds nobody.
elseif not found[1] or (not is_own and (header.step == 'change' or (stream and not has_group()))) then
  written = try('HSET', record, 'format', '1', 'filter', header.filter, 'checked', '0')
end
-- A full server must not keep a consumer from making room. The next check stores the record.
if is_error(written) and (found[1] and not is_own or not error_text(written):find('^OOM')) then
  return { err = error_text(written) }
end
return read()
