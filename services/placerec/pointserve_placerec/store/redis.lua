-- Every operation of the Redis store. ARGV is the operation's name, a map's key, and the operation's arguments.
--
-- pointserve:maps                         hash: each map's key, by name
-- pointserve:drafts                       sorted set: the keys of staging maps, by last write time
-- pointserve:map:KEY                      hash: format, version, compressor, name
-- pointserve:map:KEY:records, :codes      hashes, by submap
-- pointserve:map:KEY:log                  sorted set: each submap, deleted ones too, by the version of its last change
-- pointserve:map:KEY:digests              set: the digests that have descriptors
-- pointserve:map:KEY:descriptors:DIGEST   hash, by submap
--
-- There is no #!lua line, because with one a full Redis would also reject reads and deletions.
local call, key = redis.call, ARGV[2]
local maps, staging_maps, prefix = 'pointserve:maps', 'pointserve:drafts', 'pointserve:map:'
local map = prefix .. key
local records, codes, log, digests = map .. ':records', map .. ':codes', map .. ':log', map .. ':digests'
local descriptors = map .. ':descriptors:'
local clock = call('TIME')
local store_operations, map_operations = {}, {}

-- Versions follow the clock, so that a Redis restored from a backup never reuses one.
local function record_change(id)
  -- As text, since some releases of 7.2 would write a round number with an exponent.
  local version = string.format('%.0f', math.max(call('HGET', map, 'version') + 1, clock[1] * 1e6 + clock[2]))
  call('HSET', map, 'version', version)
  call('ZADD', log, version, id)
end

local function delete_descriptors(id)
  for _, digest in ipairs(call('SMEMBERS', digests)) do call('HDEL', descriptors .. digest, id) end
end

local function unlink_map(other_key)
  local base = prefix .. other_key
  local name = call('HGET', base, 'name')
  if name then call('HDEL', maps, name) end
  for _, digest in ipairs(call('SMEMBERS', base .. ':digests')) do call('UNLINK', base .. ':descriptors:' .. digest) end
  call('UNLINK', base, base .. ':records', base .. ':codes', base .. ':log', base .. ':digests')
  call('ZREM', staging_maps, other_key)
end

function store_operations.list_names()
  return call('HKEYS', maps)
end

function store_operations.get_metadata(name)
  local map_key = call('HGET', maps, name)
  if not map_key then return false end
  local fields = call('HMGET', prefix .. map_key, 'format', 'version')
  return {map_key, fields[1], fields[2], call('HLEN', prefix .. map_key .. ':records')}
end

function store_operations.delete_abandoned_maps(timeout_s)
  for _, other_key in ipairs(call('ZRANGEBYSCORE', staging_maps, '-inf', clock[1] - timeout_s)) do unlink_map(other_key) end
end

function store_operations.create_staging_map(format, compressor)
  call('HSET', map, 'format', format, 'version', 0, 'compressor', compressor)
  call('ZADD', staging_maps, clock[1], key)
end

function store_operations.delete_map(only_staging)
  if only_staging == '0' or call('ZSCORE', staging_maps, key) then unlink_map(key) end
end

function map_operations.get_compressor()
  return call('HGET', map, 'compressor')
end

function map_operations.count_descriptors()
  local rows = {}
  for i, digest in ipairs(call('SMEMBERS', digests)) do rows[i] = {digest, call('HLEN', descriptors .. digest)} end
  return rows
end

-- The number of digests, the digests, then the ids.
function map_operations.read_submaps(count)
  local rows = {}
  for i = 4 + count, #ARGV do
    local id = ARGV[i]
    local row = {id, call('HGET', records, id), call('HGET', codes, id)}
    for j = 1, count do row[3 + j] = call('HGET', descriptors .. ARGV[3 + j], id) end
    if row[2] then rows[#rows + 1] = row end
  end
  return rows
end

function map_operations.read_changes(after, limit, digest)
  local entries, rows = call('ZRANGEBYSCORE', log, '(' .. after, '+inf', 'WITHSCORES', 'LIMIT', 0, limit), {}
  for i = 1, #entries, 2 do
    local id = entries[i]
    rows[#rows + 1] = {tonumber(entries[i + 1]), id, call('HGET', records, id), call('HGET', descriptors .. digest, id)}
  end
  return rows
end

-- For each submap: its id, record and codes, the number of its descriptors, then each one's digest and bytes.
function map_operations.write_submaps(only_descriptors)
  local i = 4
  while ARGV[i] do
    local id, next_submap = ARGV[i], i + 4 + 2 * ARGV[i + 3]
    local changed = call('HGET', records, id) ~= ARGV[i + 1] or call('HGET', codes, id) ~= ARGV[i + 2]
    if not changed or only_descriptors == '0' then
      -- A full Redis rejects only a script's first write, and never a deletion, so an insertion must come first.
      if changed then
        call('HSET', records, id, ARGV[i + 1])
        call('HSET', codes, id, ARGV[i + 2])
        delete_descriptors(id)
      end
      for j = i + 4, next_submap - 1, 2 do
        if call('HGET', descriptors .. ARGV[j], id) ~= ARGV[j + 1] then
          call('HSET', descriptors .. ARGV[j], id, ARGV[j + 1])
          call('SADD', digests, ARGV[j])
          changed = true
        end
      end
      if changed then record_change(id) end
    end
    i = next_submap
  end
  if call('ZSCORE', staging_maps, key) then call('ZADD', staging_maps, clock[1], key) end
end

function map_operations.delete_submap(id, max_tombstone_count)
  if call('HDEL', records, id) == 0 then return 0 end
  call('HDEL', codes, id)
  delete_descriptors(id)
  local submaps = call('HLEN', records)
  if call('ZCARD', log) - submaps > math.max(submaps, max_tombstone_count) then
    for _, logged_id in ipairs(call('ZRANGE', log, 0, -1)) do
      if call('HEXISTS', records, logged_id) == 0 then call('ZREM', log, logged_id) end
    end
  end
  record_change(id)
  return 1
end

function map_operations.prune_descriptors(kept_digest)
  for _, digest in ipairs(call('SMEMBERS', digests)) do
    if digest ~= kept_digest then
      call('UNLINK', descriptors .. digest)
      call('SREM', digests, digest)
    end
  end
end

function map_operations.publish_map(name, replace)
  local existing_key = call('HGET', maps, name)
  if existing_key and existing_key ~= key then
    if replace == '0' then return 0 end
    unlink_map(existing_key)
  end
  call('HSET', maps, name, key)
  call('HSET', map, 'name', name)
  call('ZREM', staging_maps, key)
  return 1
end

if map_operations[ARGV[1]] and call('EXISTS', map) == 0 then return redis.error_reply('GONE no such map') end
return (store_operations[ARGV[1]] or map_operations[ARGV[1]])(ARGV[3], ARGV[4], ARGV[5])
