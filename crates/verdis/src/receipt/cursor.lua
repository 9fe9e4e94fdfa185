-- Runs commands if a cursor names their predecessor. Follows receipt.lua.
--
-- A cursor of format 1 counts a sequence's batches. One of format 2 counts a job's operations in its
-- slot, and header.counted may then hold:
--   opens    the cursor need not exist yet
--   release  the count up to which receipts may be dropped
--   notes    what must be remembered of the operations after the count `after`, up to `release`

local function sequence()
  local function drop_receipts(through)
    for _, field in ipairs(try('HKEYS', key)) do
      if (tonumber(field) or math.huge) <= through then try('HDEL', key, field) end
    end
  end

  local has_written, is_new = false, false

  local function apply_and_advance(version)
    -- Cursors live in database 0, which can be flushed while the data stays. So the first call leaves a
    -- mark in the data's database too.
    local why = is_new and (header.again and in_own_database(try, 'HGET', key, 'position') and 'flushed' or doubt())
    if why then return { 'unproven', why } end
    local store_mark = is_new and header.db ~= 0 and function()
      if records().prepare_lifetime(key, ttl) then return end
      try('HSET', key, 'position', header.number)
      records().renew_hash(key, ttl)
    end
    local answer = apply(function(text)
      return header.lasts and records().prepare_lifetime(key, ttl)
        or try('HSET', key, 'format', version, 'position', header.number, header.number, text)
    end, store_mark, '-')
    has_written = answer[1] == 'ran'
    return answer
  end

  local function next_batch()
    local cursor = try('HMGET', key, 'format', 'position', header.number)
    if is_error(cursor) then return refusal(cursor) end
    if cursor[1] and cursor[1] ~= '1' then return { 'unreadable' } end
    local position = tonumber(cursor[2]) or 0
    if position >= header.number then
      local receipt = cursor[3] and parse(cursor[3])
      if not receipt then return { 'released' } end
      return receipt.fingerprint == fingerprint and repeat_answer(receipt) or { 'mismatch' }
    end
    if position ~= header.previous then return { 'gap' } end
    is_new = position == 0
    local answer = apply_and_advance('1')
    if answer[1] == 'ran' then drop_receipts(header.release) end
    return answer
  end

  -- The replies of operations that have applied, however they were divided into calls then.
  local function recall()
    -- The replies that a receipt holds, one by one.
    local function split_replies(text)
      local replies, start, from, missing = {}, 1, 1, 1
      while from <= #text do
        local _, stop, kind, rest = text:find('^(.)([^\r]*)\r\n', from)
        if not stop then return {} end
        local size = tonumber(rest) or -1
        from = stop + 1 + ((kind == '$' or kind == '!') and size >= 0 and size + 2 or 0)
        missing = missing - 1 + (kind == '*' and math.max(size, 0) or 0)
        if missing == 0 then
          replies[#replies + 1], start, missing = text:sub(start, from - 1), from, 1
        end
      end
      return replies
    end

    local ends, replies, count = {}, {}, header.previous
    for _, field in ipairs(try('HKEYS', key)) do
      if (tonumber(field) or 0) > count then ends[#ends + 1] = tonumber(field) end
    end
    table.sort(ends)
    for _, stop in ipairs(ends) do
      local receipt = parse(try('HGET', key, stop))
      if not receipt or receipt.state == 'started' then return { 'interrupted' } end
      local held = split_replies(receipt.replies)
      if count < stop - #held then break end
      while count < math.min(stop, header.number) do
        count = count + 1
        replies[#replies + 1] = held[#held - (stop - count)]
      end
      if count == header.number then
        receipt.replies = table.concat(replies)
        return repeat_answer(receipt)
      end
    end
    -- Another process has released them, so the caller must read the cursor's notes.
    return { 'gap' }
  end

  -- The notes are stored before the receipts go, so that a verdict always follows from one of them.
  local function release(counted)
    try('HDEL', key, '') -- After any write, even a full server takes the next.
    if header.lasts and records().prepare_lifetime(key, ttl) then return end
    has_written = true
    local stored
    if counted.notes then
      local notes = (try('HGET', key, 'notes') or '') .. counted.notes
      stored = try('HSET', key, 'released', counted.release, 'notes', notes)
    else
      stored = try('HSET', key, 'released', counted.release)
    end
    if not is_error(stored) then drop_receipts(counted.release) end
  end

  local function next_operations(counted)
    local cursor = try('HMGET', key, 'format', 'position', 'released')
    if is_error(cursor) then return refusal(cursor) end
    if cursor[1] and cursor[1] ~= '2' then return { 'unreadable' } end
    local position, released = tonumber(cursor[2]) or 0, tonumber(cursor[3]) or 0
    local answer
    if position >= header.number then
      answer = recall()
    elseif position ~= header.previous or not (cursor[1] or counted.opens) then
      return { 'gap' }
    else
      is_new = not cursor[1]
      answer = apply_and_advance('2')
    end
    if counted.release and answer[1] ~= 'refused' and counted.after <= released and released < counted.release then
      release(counted)
    end
    return answer
  end

  local answer = header.counted and next_operations(header.counted) or next_batch()
  if answer[1] == 'found' then
    -- A cursor must outlive every copy of the request, and WAIT covers only what this connection wrote.
    try('HDEL', key, '') -- After any write, even a full server takes the next.
    try('HSET', key, 'position', try('HGET', key, 'position'))
    has_written = true
    records().prepare_lifetime(key, ttl)
  end
  if has_written and not use_database(0) then
    local is_plain = not header.lasts and (is_new or try('PTTL', key) ~= -1)
    if is_plain then try('PEXPIRE', key, ttl) else records().renew_hash(key, ttl) end
  end
  return answer
end

