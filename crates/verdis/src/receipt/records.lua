-- Gives receipts and cursors the kind of lifetime that suits the server. Follows lifetime.lua.
--
-- header.lasts is 'must' on a server that evicts keys with a TTL, and 'may' on one that will not say.
-- Otherwise records have a plain TTL. This call's `way` is 'key', 'fields' or 'index'.
local way = not header.lasts and 'key'

-- Comes before a record is written. Returns an error if it cannot have the lifetime that it must.
local function prepare_lifetime(key, ttl)
  if not way and has_field_ttls(key) and not is_denied('HPTTL', key, 'FIELDS', '1', 'x') then way = 'fields' end
  if way == 'key' or way == 'fields' then return nil end
  local added = set_deadline(key, ttl)
  if not is_error(added) then
    way = 'index'
  elseif header.lasts == 'may' and not added.err:find('^TRYAGAIN') then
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
  local left = try('PTTL', key)
  local has_key_ttl = type(left) == 'number' and left >= 0
  if way == 'key' or has_key_ttl and is_error(try('PERSIST', key)) then
    if not has_key_ttl and has_field_ttls(key) then set_field_ttls(key, 'HPERSIST') end
    return try('PEXPIRE', key, ttl)
  end
  if way == 'fields' then
    set_field_ttls(key, 'HPEXPIRE', ttl)
    drop_deadline(key)
  end
  return 1
end

