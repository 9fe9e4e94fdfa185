-- Runs the commands of one entry of a replay. Follows receipt/commands.lua.

-- Redis 6.2 hides an error's code behind the script's line number.
local function refused(reply)
  return { err = error_text(reply) }
end

-- One word for an error. Its text can quote a value, so it stays on the server.
local function failure_code(reply)
  local text = error_text(reply)
  if text == 'ERR unknown command' then return 'UNKNOWN' end
  if text:find('^ERR.* not an integer') then return 'NOTINTEGER' end
  if text:find('^ERR.* not a .*float') then return 'NOTFLOAT' end
  if text:find('^ERR.* would overflow') then return 'OVERFLOW' end
  if text:find('^ERR syntax error') then return 'SYNTAX' end
  if text:find('^ERR The ID specified in XADD') then return 'LOWID' end
  return text:match('^%S*')
end

-- Where the steps and the arguments go on after count commands.
local function skip_entry(count, step, at)
  for own = step, step + count - 1 do at = at + header.steps[own] end
  return step + count, at
end

-- Runs count commands, from header.steps[step] and ARGV[at] on. Returns a letter and the first error:
-- Delivered, Failed, or Partly failed. With header.stops_early, a first command that fails is the last.
-- After P, the error is followed by the numbers of the commands that failed, as in 'WRONGTYPE 2, 3'.
local function run_entry(count, step, at)
  -- An entry that the ACL would stop halfway does not begin.
  if count > 1 and refuse_group(header.steps, step, count, at) then return 'F', 'NOPERM' end
  local succeeded, failure, missing = 0, '', {}
  for own = step, step + count - 1 do
    local last = at + header.steps[own] - 1
    local reply = try(unpack(ARGV, at, last))
    if not is_error(reply) then
      succeeded = succeeded + 1
    else
      if failure == '' then failure = failure_code(reply) end
      if #missing <= 10 then missing[#missing + 1] = #missing < 10 and format('%d', own - step + 1) or '...' end
      if header.stops_early and succeeded == 0 then break end
    end
    at = last + 1
  end
  if failure ~= '' and succeeded > 0 then return 'P', failure .. ' ' .. table.concat(missing, ', ') end
  return failure == '' and 'D' or 'F', failure
end
