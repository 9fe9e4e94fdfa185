-- Writes the audit trail. Follows steps.lua.
--
-- header.audit.records has three values for each step: the operation's id, and the first and last place
-- in KEYS of the trails of its keys.
local trail_refusal, record_write, last_trail
if header.audit then
  local settings, checked, renewed, takes_writes = header.audit, {}, {}, false
  local records = settings.records

  -- An error if the trails of these steps cannot be written. It is asked before any of them runs.
  function trail_refusal(first, last, at)
    for step = first, last do
      for place = records[step * 3 - 1], records[step * 3] do
        local trail = KEYS[place]
        if full or not takes_writes then
          -- This write always fails. Its error shows whether the server takes writes.
          local function probe() return try('XADD', trail, '0-0', 'v', '1') end
          local probed = write_first(probe, first, last, at)
          local text = is_error(probed) and error_text(probed)
          if text and not (text:find('^ERR') or text:find('greater than 0-0', 1, true)) then return probed end
        end
        if not checked[trail] then
          local length = try('XLEN', trail)
          if is_error(length) then return length end
          local is_allowed = takes_writes and header.has_all_keys
          if not is_allowed and (is_denied('XADD', trail, '*', 'v', '1') or is_denied('PEXPIRE', trail, '1')) then
            return { err = 'NOPERM this user may not write the audit trail' }
          end
        end
        checked[trail], takes_writes, last_trail = true, true, trail
      end
    end
  end

  function record_write(step, at)
    for place = records[step * 3 - 1], records[step * 3] do
      local trail = KEYS[place]
      try('XADD', trail, 'MAXLEN', settings.length, '*',
        'v', '1', 'actor', settings.actor, 'op', records[step * 3 - 2], 'command', ARGV[at]:upper())
      if not renewed[trail] then renewed[trail] = try('PEXPIRE', trail, settings.ttl) end
    end
  end
end

