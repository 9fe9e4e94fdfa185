-- Runs a user's script inside one of Verdis's, since a script cannot call EVAL. Follows commands.lua.
-- One script can be pasted in front of all this, as the function `pasted`. Others are compiled at each call.
-- These functions are made only for calls that need them.
-- luacheck: read globals pasted pasted_digest pasted_shebang
local run_script, encode_value, encode_result, may_select
if header.scripts then
  may_select = not is_denied('SELECT', format('%d', header.db))
  local is_resp3, is_recent = header.resp3, redis.acl_check_cmd ~= nil
  -- A receipt's replies are read back by a parser that takes 100 levels.
  local TOO_DEEP, max_depth = '-ERR reached lua stack limit\r\n', header.units and 90 or 5000

  local function bulk(text)
    return '$' .. #text .. '\r\n' .. text .. '\r\n'
  end

  local function one_line(text)
    return (text:gsub('[\r\n]', ' '))
  end

  -- From Redis 7.2 on, a double has the fewest digits that read back as the same number.
  local function digits(number)
    for precision = (redis.REDIS_VERSION_NUM or 0) >= 0x070200 and 15 or 17, 17 do
      local text = format('%.' .. precision .. 'g', number)
      if precision == 17 or tonumber(text) == number then return text end
    end
  end

  -- Converts a Lua value as the server converts what a script returns.
  -- has_booleans is set for a reply that a command gave in RESP3, where nil and false differ.
  function encode_value(value, has_booleans, depth)
    local kind = type(value)
    if kind == 'string' then return bulk(value) end
    if kind == 'number' then
      if has_booleans and math.abs(value) >= EXACT then error('Lua has rounded it') end
      return format(':%d\r\n', value)
    end
    if kind == 'boolean' and has_booleans then return value and '#t\r\n' or '#f\r\n' end
    if value == true then return ':1\r\n' end
    if kind ~= 'table' then return is_resp3 and '_\r\n' or '$-1\r\n' end
    if depth > max_depth then return TOO_DEEP end
    if type(rawget(value, 'err')) == 'string' then return '-' .. one_line(value.err):gsub('^%-', '') .. '\r\n' end
    if type(rawget(value, 'ok')) == 'string' then return '+' .. one_line(value.ok) .. '\r\n' end
    if type(rawget(value, 'double')) == 'number' then
      return is_resp3 and ',' .. digits(value.double) .. '\r\n' or bulk(digits(value.double))
    end
    if is_recent and type(rawget(value, 'big_number')) == 'string' then
      return is_resp3 and '(' .. one_line(value.big_number) .. '\r\n' or bulk(one_line(value.big_number))
    end
    local verbatim = is_recent and rawget(value, 'verbatim_string')
    if type(verbatim) == 'table' and type(verbatim.format) == 'string' and type(verbatim.string) == 'string' then
      local marked = (verbatim.format .. '   '):sub(1, 3) .. ':' .. verbatim.string
      return is_resp3 and '=' .. bulk(marked):sub(2) or bulk(verbatim.string)
    end
    local parts, map, set = {}, rawget(value, 'map'), rawget(value, 'set')
    map, set = type(map) == 'table' and map, type(set) == 'table' and set
    if map or set then
      for name, item in pairs(map or set) do
        parts[#parts + 1] = encode_value(name, has_booleans, depth + 1)
        if map then parts[#parts + 1] = encode_value(item, has_booleans, depth + 1) end
      end
    else
      local last = has_booleans and table.maxn(value) or 0
      while rawget(value, last + 1) ~= nil do last = last + 1 end
      for index = 1, last do parts[index] = encode_value(rawget(value, index), has_booleans, depth + 1) end
    end
    local head = is_resp3 and (map and '%' .. #parts / 2 or set and '~' .. #parts) or '*' .. #parts
    return head .. '\r\n' .. table.concat(parts)
  end

  -- On a full server, a script without a shebang is refused what needs memory until its first write.
  local function on_full_server()
    local has_written = false
    local function guard(call, raises)
      return function(name, ...)
        if not has_written and has_flag('denyoom', tostring(name), (...)) then
          return raises and error(is_recent and full or full.err, 0) or full
        end
        has_written = has_written or has_flag('write', tostring(name), (...))
        return call(name, ...)
      end
    end
    return setmetatable({ call = guard(redis.call, true), pcall = guard(try) }, { __index = redis })
  end

  -- Words a failure as the server does, with the line of the script on which it happened.
  local function describe(failure, line, digest)
    local text = type(failure) == 'table' and failure.err
    if not is_recent then
      return format('ERR Error running script (call to f_%s): @user_script:%s: ', digest, line) .. tostring(failure)
    end
    if type(text) ~= 'string' then
      text = 'ERR ' .. (type(failure) == 'table' and 'unknown error' or tostring(failure))
    end
    local name = (rawget(redis, 'VALKEY_VERSION_NUM') or 0) >= 0x090100 and '' or digest .. ', '
    return text .. format(' script: %son @user_script:%s.', name, line)
  end

  -- Nothing in it may raise, or the script's writes would have no record. Without a source, it is the pasted one.
  function encode_result(succeeded, result, line, source)
    local is_encoded, text = pcall(function()
      if succeeded then return encode_value(result, false, 0) end
      local digest = source and redis.sha1hex(source) or pasted_digest
      return encode_value({ err = describe(result, line or '?', digest) }, false, 0)
    end)
    return is_encoded and text or TOO_DEEP
  end

  local compiled = {}
  local function compile(source, shebang)
    -- On the same line as the source, so that its lines keep their numbers. It has as many locals as `pasted`.
    local head = 'local KEYS, ARGV, redis, server, _ = ...;'
    local code, problem = loadstring(head .. source:sub(shebang and #shebang + 1 or 1), '@user_script')
    compiled[source] = code
    return code, problem
  end

  -- Runs the EVAL command of size arguments at ARGV[at], and returns its encoded reply. A '#' before its
  -- number of keys stands for the pasted script. For a result that passes `needs_no_encoding`, it returns
  -- nil and that result.
  function run_script(at, size, needs_no_encoding)
    local source, count = ARGV[at + 1], ARGV[at + 2]
    local code, shebang, problem
    local is_pasted = count:byte() == 35
    if is_pasted then
      code, shebang, count = pasted, pasted_shebang, count:sub(2)
    else
      shebang = is_recent and source:match('^#![^\n]*')
      code = compiled[source]
      if not code then code, problem = compile(source, shebang) end
      if not code then return '-ERR Error compiling script (new function): ' .. one_line(problem) .. '\r\n' end
    end
    if full and shebang and not shebang:find('allow-oom', 1, true) then return '-' .. full.err .. '\r\n' end
    local last_key = at + 2 + tonumber(count)
    local line
    local keys, arguments = { unpack(ARGV, at + 3, last_key) }, { unpack(ARGV, last_key + 1, at + size - 1) }
    local api = full and not shebang and on_full_server() or redis
    local succeeded, result = xpcall(function()
      return (code(keys, arguments, api, rawget(_G, 'server') and api))
    end, function(failure)
      for level = 3, 4 do
        line = line or select(2, pcall(error, '', level)):match(':(%d+):')
      end
      return failure
    end)
    -- The script's SELECT must end with it.
    if may_select then try('SELECT', header.db) end
    if succeeded and needs_no_encoding and needs_no_encoding(result, 0) then return nil, result or false end
    return encode_result(succeeded, result, line, not is_pasted and source)
  end
end
