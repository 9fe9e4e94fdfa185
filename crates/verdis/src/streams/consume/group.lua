-- The steps on a consumer group that must look and act at once. Follows receipt/commands.lua.
--
-- KEYS[1] is the stream. header.step names the step, and header.ids the entries.
-- From Redis 7, XCLAIM drops an entry that the stream has lost from the pending list. That would hide
-- a gap, so such an entry is never claimed.
local stream, group, me = KEYS[1], header.group, header.consumer
local steps = {}

local function call(...)
  local reply = try(...)
  if is_error(reply) then error({ err = error_text(reply) }) end
  return reply
end

-- { id, consumer, idle milliseconds, deliveries }, or nil.
local function pending(id)
  return call('XPENDING', stream, group, id, id, 1)[1]
end

local function entry_at(id)
  return call('XRANGE', stream, id, id)[1]
end

-- The replies that MULTI would give for a read of new entries. A full server may refuse MULTI.
function steps.read()
  local groups, info = call('XINFO', 'GROUPS', stream), call('XINFO', 'STREAM', stream)
  local count = format('%d', header.max_entries)
  return { groups, info, call('XREADGROUP', 'GROUP', group, me, 'COUNT', count, 'STREAMS', stream, '>') }
end

-- Claims the entries that are still idle or ours, and counts no delivery. It ends at a page's size.
-- An entry that XNACK has released has the idle time -1.
-- Answers { entries, their deliveries, pending ids without an entry, how many ids it looked at }.
function steps.claim()
  local entries, deliveries, gone, bytes = {}, {}, {}, 0
  for index, id in ipairs(header.ids) do
    local found = pending(id)
    local is_own = found and (found[2] == me or found[2] == header.predecessor)
    if found and (is_own or found[3] >= header.idle or found[3] < 0) then
      local entry = entry_at(id)
      if entry then
        call('XCLAIM', stream, group, me, 0, id, 'JUSTID')
        entries[#entries + 1], deliveries[#deliveries + 1] = entry, found[4]
        for _, text in ipairs(entry[2]) do bytes = bytes + #text end
      else
        gone[#gone + 1] = id
      end
    end
    if bytes > header.max_bytes or #entries == header.max_entries then return { entries, deliveries, gone, index } end
  end
  return { entries, deliveries, gone, #header.ids }
end

-- Sets the idle time of the entries that are ours, and with header.counts their deliveries.
-- Answers the ids of the others.
function steps.keep()
  local lost, idle = {}, format('%d', header.idle)
  for index, id in ipairs(header.ids) do
    local found = pending(id)
    if not found or found[2] ~= me then
      lost[#lost + 1] = id
    elseif entry_at(id) then
      local count = format('%d', header.counts[index] or found[4])
      call('XCLAIM', stream, group, me, 0, id, 'IDLE', idle, 'RETRYCOUNT', count, 'JUSTID')
    end
  end
  return lost
end

local function fields(list)
  local named = {}
  for index = 1, #list, 2 do named[list[index]] = list[index + 1] end
  return named
end

-- Moves the group from ids[1] to ids[2], if it still stands there and no entry lies between.
-- header.counts may hold the number of entries that were added up to there.
function steps.move()
  local from, to, read = header.ids[1], header.ids[2], header.counts[1]
  if from ~= to and call('XRANGE', stream, '(' .. from, to, 'COUNT', 1)[1] then return {} end
  for _, list in ipairs(call('XINFO', 'GROUPS', stream)) do
    local found = fields(list)
    if found.name == group and found['last-delivered-id'] == from then
      call('XGROUP', 'SETID', stream, group, to, unpack(read and { 'ENTRIESREAD', format('%d', read) } or {}))
    end
  end
  return {}
end

-- Removing a consumer drops what is pending for it, so one that has entries stays.
function steps.leave()
  if not call('XPENDING', stream, group, '-', '+', 1, me)[1] then call('XGROUP', 'DELCONSUMER', stream, group, me) end
  return {}
end

-- A refusal goes back as the server's own error, without the script's line number.
return select(2, pcall(steps[header.step]))
