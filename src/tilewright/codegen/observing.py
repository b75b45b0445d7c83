"""The function through which an entry tells a profiler about each kernel. See `runtime/program.py`."""

OBSERVE = "tw_observe"

OBSERVE_FUNCTION = f"""
define void @{OBSERVE}(ptr %context, i64 %kernel, i64 %operations, i64 %weights, i64 %others) nounwind {{
  %field = getelementptr ptr, ptr %context, i64 9
  %observe = load ptr, ptr %field
  %absent = icmp eq ptr %observe, null
  br i1 %absent, label %done, label %tell
tell:
  call void %observe(i64 %kernel, i64 %operations, i64 %weights, i64 %others)
  br label %done
done:
  ret void
}}
"""
