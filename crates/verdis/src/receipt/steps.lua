-- Runs steps, and encodes their replies as RESP2. Follows user_script.lua.

-- Runs the steps from first to last, whose arguments start at ARGV[at]. Returns the encoded replies and
-- the number of commands that succeeded. after_success(step, at) is called for each of those.
local function run_steps(first, last, at, after_success)
  local steps, replies, count, succeeded = header.steps, {}, 0, 0
  local refusals, refusals_start
  -- Most replies are OK or a small count, and formatting costs more than looking up.
  local numbers = last > first + 2 and {}
  for step = first, last do
    local size = steps[step]
    if size < 0 then
      refusals, refusals_start = refuse_group(steps, step + 1, -size, at), count
    else
      count = count + 1
      if size == 0 then
        replies[count], size = ARGV[at], 1
      elseif refusals and refusals[count - refusals_start] then
        replies[count] = refusals[count - refusals_start]
      else
        local text, failed
        if run_script and ARGV[at] == 'EVAL' then
          -- A script that fails may have written first, so it counts as a success.
          text = run_script(at, size)
        else
          local reply = try(unpack(ARGV, at, at + size - 1))
          text = numbers and numbers[reply]
          if not text then
            local kind = type(reply)
            text = kind == 'table' and reply.ok == 'OK' and '+OK\r\n' or encode(reply)
            if numbers and kind == 'number' then numbers[reply] = text end
            failed = kind == 'table' and reply.err
          end
        end
        replies[count] = text or read_back(at)
        if not failed then
          succeeded = succeeded + 1
          if after_success then after_success(step, at) end
        end
      end
      at = at + size
    end
  end
  return replies, succeeded
end
