-- Compares a consumer's filter and order with its group's. Follows receipt/commands.lua.
--
-- KEYS[1] is the group's record. KEYS[2] is its stream, if the group was missing at the last look.
-- Answers the record as it is afterwards: { format, filter, checked, order }.
local record, stream = KEYS[1], KEYS[2]

local function has_group()
  local reply = try('XPENDING', stream, header.group, '-', '+', 1)
  return not (is_error(reply) and error_text(reply):find('^NOGROUP'))
end

local function read()
  return try('HMGET', record, 'format', 'filter', 'checked', 'order')
end

local found = read()
if is_error(found) then return { err = error_text(found) } end
if found[1] and found[1] ~= '1' then return found end
local is_own, has_own_order, written = found[2] == header.filter, (found[4] or '') == header.order, nil
local differs = not (is_own and has_own_order)
local may_change = (is_own or header.changes_filter) and (has_own_order or header.changes_order)

if header.step == 'withdraw' then
  if is_own and found[3] ~= '1' then written = try('HDEL', record, 'format', 'filter', 'checked', 'order') end
elseif header.step == 'confirm' and is_own then
  written = try('HSET', record, 'checked', '1')
-- If the group was deleted, its old record is replaced.
elseif not found[1] or (differs and stream and not has_group()) then
  written = try('HSET', record, 'format', '1', 'filter', header.filter, 'checked', '0', 'order', header.order)
elseif differs and header.step == 'change' and may_change then
  written = try('HSET', record, 'filter', header.filter, 'checked', is_own and found[3] or '0', 'order', header.order)
end
-- A full server must not keep a consumer from making room. The next check stores the record.
if is_error(written) and (found[1] and differs or not error_text(written):find('^OOM')) then
  return { err = error_text(written) }
end
return read()
