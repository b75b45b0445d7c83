; What the pool asks of Windows.

declare ptr @_aligned_malloc(i64, i64)
declare void @_aligned_free(ptr)
declare i32 @SwitchToThread()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @CloseHandle(ptr)
declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)

define internal ptr @os_allocate(i64 %alignment, i64 %size) nounwind {
  %memory = call ptr @_aligned_malloc(i64 %size, i64 %alignment)
  ret ptr %memory
}

define internal void @os_free(ptr %memory) nounwind {
  call void @_aligned_free(ptr %memory)
  ret void
}

; There is no fork, so any number but 0 will do.
define internal i32 @os_process() nounwind {
  ret i32 1
}

define internal void @os_yield() nounwind {
  call i32 @SwitchToThread()
  ret void
}

define internal i64 @os_nanoseconds() nounwind {
  %ticks.p = alloca i64
  %rate.p = alloca i64
  call i32 @QueryPerformanceCounter(ptr %ticks.p)
  call i32 @QueryPerformanceFrequency(ptr %rate.p)
  %ticks = load i64, ptr %ticks.p
  %rate = load i64, ptr %rate.p
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %scaled = mul i64 %rest, 1000000000
  %fraction = udiv i64 %scaled, %rate
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

define internal i1 @os_start(ptr %handle.p, i64 %stack, ptr %function, ptr %argument) nounwind {
  ; The flag makes the stack's size a reservation, and not memory that is committed.
  %handle = call ptr @CreateThread(ptr null, i64 %stack, ptr %function, ptr %argument, i32 65536, ptr null)
  store ptr %handle, ptr %handle.p
  %created = icmp ne ptr %handle, null
  ret i1 %created
}

define internal void @os_join(ptr %handle) nounwind {
  call i32 @WaitForSingleObject(ptr %handle, i32 -1)
  call i32 @CloseHandle(ptr %handle)
  ret void
}

define internal void @os_prepare(ptr %mutex, ptr %condition) nounwind {
  call void @InitializeSRWLock(ptr %mutex)
  call void @InitializeConditionVariable(ptr %condition)
  ret void
}

define internal void @os_lock(ptr %mutex) nounwind {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @os_unlock(ptr %mutex) nounwind {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @os_wait(ptr %condition, ptr %mutex) nounwind {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret void
}

define internal void @os_wake_all(ptr %condition) nounwind {
  call void @WakeAllConditionVariable(ptr %condition)
  ret void
}
