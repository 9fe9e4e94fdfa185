-- Reads and writes one receipt. Follows records.lua. It is a string, or with field TTLs a hash.

-- The milliseconds that a receipt has left, or -1 if it has no lifetime.
local function time_left(key)
  local left = try('PTTL', key)
  if left ~= -1 then return is_error(left) and -1 or left end
  local fields = has_field_ttls(key) and try('HPTTL', key, 'FIELDS', '1', 'receipt')
  if fields and not is_error(fields) then return fields[1] end
  local deadline, now = try('ZSCORE', header.index, key), server_millis()
  return now and type(deadline) == 'string' and math.max(deadline - now, 0) or -1
end

-- Its text, false if there is none, or an error.
local function read_receipt(key)
  local text = try('GET', key)
  if is_error(text) and text.err:find('WRONGTYPE') then return try('HGET', key, 'receipt') end
  if way ~= 'key' and type(text) == 'string' and time_left(key) == 0 then return false end
  return text
end

local function write_receipt(key, text, ttl)
  local refused = way ~= 'key' and prepare_lifetime(key, ttl)
  if refused then return refused end
  if way == 'key' then return try('SET', key, text, 'PX', ttl) end
  if way == 'index' then return try('SET', key, text) end
  local written = try('HSET', key, 'receipt', text)
  if is_error(written) and written.err:find('WRONGTYPE') then
    -- While a slot migrates, a key that is removed cannot be made again.
    refused = refusal_in_cluster()
    if refused then return refused end
    try('PEXPIRE', key, '0')
    drop_deadline(key)
    written = try('HSET', key, 'receipt', text)
  end
  return is_error(written) and written or try('HPEXPIRE', key, ttl, 'FIELDS', '1', 'receipt')
end

-- A full server allows this too. The write also makes a WAIT cover the receipt.
local function set_time_left(key, text, ttl)
  if way == 'key' and try('PTTL', key) ~= -1 then return try('PEXPIRE', key, ttl) end
  try('PEXPIRE', key, 'never') -- After any write, even a full server takes the next.
  return write_receipt(key, text, ttl)
end

-- Gives a receipt at least `ttl` to live, and returns what it has then.
local function extend_receipt(key, text, ttl)
  local left = time_left(key)
  if left < 0 or left >= tonumber(ttl) or is_error(set_time_left(key, text, ttl)) then return left end
  return tonumber(ttl)
end

