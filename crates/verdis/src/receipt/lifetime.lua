-- Lifetimes that do not expose a record to eviction. Follows header.lua.
--
-- A volatile-* policy evicts exactly the keys that have a TTL. So there a record gets none, and expires in
-- one of two other ways:
--   fields  It is a hash, and each field has a TTL. That takes Redis 7.4 or Valkey 9.
--   index   The sorted set header.index has its deadline, and a later call removes it.
--
-- Making a function takes time in every call, so these are made only in calls that need them.
local function load_lifetimes()
  local clock, can_remove

  local function server_millis()
    clock = clock or try('TIME')
    return not is_error(clock) and clock[1] * 1000 + math.floor(clock[2] / 1000)
  end

  -- Only on a Cluster does the index's name end in a tag.
  local function refusal_in_cluster()
    return header.index:sub(-2) == '}:' and refusal_if_migrating('PTTL', header.index) or nil
  end

  local function has_field_ttls(key)
    local is_known, is_allowed = pcall(redis.acl_check_cmd, 'HPEXPIRE', key, '1', 'FIELDS', '1', 'x')
    return is_known and is_allowed
  end

  -- Up to `limit` keys whose deadlines have passed, or an error.
  local function overdue(limit)
    local now = not (is_denied('ZREM', header.index, '') or is_denied('PTTL', header.index)) and server_millis()
    if not now then return { err = 'NOPERM' } end
    return try('ZRANGEBYSCORE', header.index, '-inf', format('%d', now), 'LIMIT', '0', limit)
  end

  -- Returns an error if the deadline could not be stored, or if this user could not act on it.
  local function set_deadline(key, ttl)
    -- During a migration, each of the two nodes could get an index of its own.
    can_remove = can_remove or refusal_in_cluster() or overdue('1')
    if is_error(can_remove) then return can_remove end
    return try('ZADD', header.index, format('%d', server_millis() + ttl), key)
  end

  local function remove_overdue(limit)
    for _, key in ipairs(overdue(limit)) do
      -- A key that has got a TTL since is left to that. One that is migrating waits for the next call.
      local left = try('PTTL', key)
      if left == -1 then left = try('PEXPIRE', key, '0') end
      if not is_error(left) then try('ZREM', header.index, key) end
    end
  end

  return {
    server_millis = server_millis, refusal_in_cluster = refusal_in_cluster, has_field_ttls = has_field_ttls,
    set_deadline = set_deadline, remove_overdue = remove_overdue,
  }
end

