"""The functions that an entry calls for memory whose size only a run knows. See `runtime/program.py`."""

RESERVE, COPY = "tw_reserve", "tw_copy"

# A block that must grow gets half as much again, so that a growing cache or stack seldom moves.
# If that memory is not to be had, the block stays as it was.
BLOCK_FUNCTIONS = f"""
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @{COPY}(ptr %context, ptr %to, ptr %from, i64 %bytes) nounwind {{
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}}

define void @{RESERVE}(ptr %context, ptr %block, i64 %bytes, i64 %kept) nounwind {{
  %allocate.field = getelementptr ptr, ptr %context, i64 5
  %allocate = load ptr, ptr %allocate.field
  %half = lshr i64 %bytes, 1
  %room = add i64 %bytes, %half
  %asked = add i64 %room, 64
  %raw = call ptr %allocate(i64 %asked)
  %failed = icmp eq ptr %raw, null
  br i1 %failed, label %done, label %move
move:
  %number = ptrtoint ptr %raw to i64
  %past = add i64 %number, 63
  %aligned = and i64 %past, -64
  %start = inttoptr i64 %aligned to ptr
  %old = load ptr, ptr %block
  call void @llvm.memcpy.p0.p0.i64(ptr %start, ptr %old, i64 %kept, i1 false)
  %release.field = getelementptr ptr, ptr %context, i64 6
  %release = load ptr, ptr %release.field
  %room.field = getelementptr i64, ptr %block, i64 1
  %raw.field = getelementptr i64, ptr %block, i64 2
  %old.raw = load ptr, ptr %raw.field
  call void %release(ptr %old.raw)
  store ptr %start, ptr %block
  store i64 %room, ptr %room.field
  store ptr %raw, ptr %raw.field
  br label %done
done:
  ret void
}}
"""
