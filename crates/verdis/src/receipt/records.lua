-- Reads and writes receipts and cursors, with the lifetime that suits the server. Follows lifetime.lua.
--
-- header.lasts is 'must' on a server that evicts keys with a TTL, and 'may' on one that will not say.
-- Otherwise records have a plain TTL. This call's `way` is 'key', 'fields' or 'index'.
-- A receipt is a string, or with field TTLs a hash.
local function load_records()
  local lifetimes, way = load_lifetimes(), not header.lasts and 'key'

  -- Comes before a record is written. Returns an error if it cannot have the lifetime that it must.
  local function prepare_lifetime(key, ttl)
    if not way and lifetimes.has_field_ttls(key) and not is_denied('HPTTL', key, 'FIELDS', '1', 'x') then
      way = 'fields'
    end
    if way == 'key' or way == 'fields' then return nil end
    local added = lifetimes.set_deadline(key, ttl)
    if not is_error(added) then
      way = 'index'
    elseif header.lasts == 'may' and not (added.err:find('^TRYAGAIN') or added.err:find('OOM')) then
      way = 'key'
    elseif added.err:find('NOPERM') or added.err:find('ACL') or added.err:find('user executing') then
      return {
        err = 'NOPERM this server evicts keys that have a TTL; so that receipts last, '
          .. 'grant +hpexpire +hpttl +persist +exists +zadd +zscore +zrangebyscore +zrem',
      }
    else
      return added
    end
  end

  -- A deadline from before the server had field TTLs must not end a record that has them now.
  local function drop_deadline(key)
    if not is_denied('ZREM', header.index, key) then try('ZREM', header.index, key) end
  end

  local function set_field_ttls(key, ...)
    local fields = try('HKEYS', key)
    for from = 1, #fields, 1000 do
      local to, words = math.min(from + 999, #fields), { ... }
      table.insert(words, 2, key)
      words[#words + 1] = 'FIELDS'
      words[#words + 1] = format('%d', to - from + 1)
      for index = from, to do words[#words + 1] = fields[index] end
      try(unpack(words))
    end
  end

  -- Comes after a cursor is written. The server's policy may have changed since it was last renewed.
  local function renew_hash(key, ttl)
    -- Its new deadline was refused. It keeps the old one, since a TTL would let it be evicted.
    if not way then return 1 end
    local left = try('PTTL', key)
    local has_key_ttl = type(left) == 'number' and left >= 0
    if way ~= 'fields' and way ~= 'index' or has_key_ttl and is_error(try('PERSIST', key)) then
      if not has_key_ttl and lifetimes.has_field_ttls(key) then set_field_ttls(key, 'HPERSIST') end
      return try('PEXPIRE', key, ttl)
    end
    if way == 'fields' then
      set_field_ttls(key, 'HPEXPIRE', ttl)
      drop_deadline(key)
    end
    return 1
  end

  -- The milliseconds that a receipt has left, or -1 if it has no lifetime.
  local function time_left(key)
    local left = try('PTTL', key)
    if left ~= -1 then return is_error(left) and -1 or left end
    local fields = lifetimes.has_field_ttls(key) and try('HPTTL', key, 'FIELDS', '1', 'receipt')
    if fields and not is_error(fields) then return fields[1] end
    local deadline, now = try('ZSCORE', header.index, key), lifetimes.server_millis()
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
      refused = lifetimes.refusal_in_cluster()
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
    -- A transaction's lookup is sent before the policy is known, so it leaves the lifetime as it is.
    if way == 'key' and header.mode == 'look' then
      if not is_error(try('GET', key)) then return try('SET', key, text) end
      try('HSET', key, 'seen', '')
      return try('HDEL', key, 'seen')
    end
    return write_receipt(key, text, ttl)
  end

  -- Gives a receipt at least `ttl` to live, and returns what it has then.
  local function extend_receipt(key, text, ttl)
    local left = time_left(key)
    if left < 0 or left >= tonumber(ttl) or is_error(set_time_left(key, text, ttl)) then return left end
    return tonumber(ttl)
  end

  return {
    prepare_lifetime = prepare_lifetime, renew_hash = renew_hash, time_left = time_left, read = read_receipt,
    write = write_receipt, set_time_left = set_time_left, extend = extend_receipt,
    remove_overdue = lifetimes.remove_overdue,
  }
end

