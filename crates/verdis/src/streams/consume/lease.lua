-- Decides which of a group's ordered consumers handles one stream. Follows receipt/commands.lua.
--
-- KEYS[1] is the stream's lease. It has no TTL, so that volatile-* policies leave it alone. A member's
-- field holds 'DEADLINE INDEX DRAINS', and a member past its deadline is removed by the next call.
-- header.step is 'join', which also takes a lease that is offered, 'renew', 'release' or 'leave'.
-- Answers { the caller's role, the name of the consumer that last took the lease before this call }.
local lease, me, step = KEYS[1], header.member, header.step
-- A deadline that lies further ahead was set by another clock, as before a failover.
local FURTHEST = 10000

local function call(...)
  local reply = try(...)
  if is_error(reply) then error({ err = error_text(reply) }) end
  return reply
end

-- Drains come first, since they must end. The oldest come first among the others, so that a
-- newcomer takes no stream from a consumer that has only one.
local function choose(members)
  local all, drains = {}, {}
  for name, member in pairs(members) do
    all[#all + 1] = name
    if member.drains == '1' then drains[#drains + 1] = name end
  end
  local names = #drains > 0 and drains or all
  table.sort(names)
  -- Members may list other streams, so all go by the first one's index of this stream.
  return names[members[names[1]].index % #names + 1]
end

local function run()
  local time, list = call('TIME'), call('HGETALL', lease)
  local now, stored, members = time[1] * 1000 + math.floor(time[2] / 1000), {}, {}
  for index = 1, #list, 2 do stored[list[index]] = list[index + 1] end
  if stored.format and stored.format ~= '1' then return { 'newer' } end
  -- A full server checks memory only until a script's first write.
  call('HDEL', lease, '')
  for field, value in pairs(stored) do
    local name = field:match('^member:(.*)')
    local deadline, index, drains = value:match('^(%d+) (%d+) (%d)$')
    local left = (tonumber(deadline) or 0) - now
    if name and left > 0 and left <= FURTHEST and not (name == me and step == 'leave') then
      members[name] = { index = tonumber(index), drains = drains }
    elseif name then
      call('HDEL', lease, field)
    end
  end
  local owner = stored.owner
  if owner and (not members[owner] or (owner == me and step == 'release')) then
    owner = nil
    call('HDEL', lease, 'owner')
  end
  if not members[me] and step ~= 'join' then
    if step == 'leave' and not next(members) then call('HDEL', lease, 'format', 'consumer') end
    return { 'absent' }
  end
  members[me] = { index = header.index, drains = header.drains and '1' or '0' }
  local own = format('%d %d %s', now + header.millis, header.index, members[me].drains)
  call('HSET', lease, 'format', '1', 'member:' .. me, own)
  local is_chosen = choose(members) == me
  if not owner and is_chosen and step == 'join' then
    owner = me
    call('HSET', lease, 'owner', me, 'consumer', header.consumer)
  end
  if owner == me then return { is_chosen and 'owner' or 'outgoing', stored.consumer } end
  return { not owner and is_chosen and 'offered' or 'waiting' }
end

-- A refusal goes back as the server's own error, without the script's line number.
return select(2, pcall(run))
