; What the pool asks of a JavaScript host, and the parts of a context that only native code can name.

declare ptr @host_allocate(i64)
declare void @host_release(ptr)
declare i32 @host_start(ptr, ptr)
declare double @host_now()
declare i32 @llvm.wasm.memory.atomic.wait32(ptr, i32, i64)
declare i32 @llvm.wasm.memory.atomic.notify(ptr, i32)

define void @tw_prepare(ptr %context) nounwind {
  %allocate.p = getelementptr i64, ptr %context, i64 5
  %release.p = getelementptr i64, ptr %context, i64 6
  store ptr @tw_parallel_for, ptr %context
  store ptr @host_allocate, ptr %allocate.p
  store ptr @host_release, ptr %release.p
  ret void
}

define void @tw_thread(ptr %function, ptr %argument) nounwind {
  call ptr %function(ptr %argument)
  ret void
}

; The host aligns all that it allocates.
define internal ptr @os_allocate(i64 %alignment, i64 %size) nounwind {
  %memory = call ptr @host_allocate(i64 %size)
  ret ptr %memory
}

define internal void @os_free(ptr %memory) nounwind {
  call void @host_release(ptr %memory)
  ret void
}

define internal i32 @os_process() nounwind {
  ret i32 1
}

define internal void @relax() nounwind {
  ret void
}

define internal void @os_yield() nounwind {
  ret void
}

define internal i64 @os_nanoseconds() nounwind {
  %milliseconds = call double @host_now()
  %nanoseconds = fmul double %milliseconds, 1.0e6
  %whole = fptosi double %nanoseconds to i64
  ret i64 %whole
}

define internal i1 @os_start(ptr %handle.p, i64 %stack, ptr %function, ptr %argument) nounwind {
  %status = call i32 @host_start(ptr %function, ptr %argument)
  %started = icmp ne i32 %status, 0
  ret i1 %started
}

; The host ends its workers itself.
define internal void @os_join(ptr %handle) nounwind {
  ret void
}

define internal void @os_prepare(ptr %mutex, ptr %condition) nounwind {
  ret void
}

; It spins, since a page's main thread may not wait.
define internal void @os_lock(ptr %mutex) nounwind {
entry:
  br label %try
try:
  %held = atomicrmw xchg ptr %mutex, i32 1 seq_cst
  %taken = icmp eq i32 %held, 0
  br i1 %taken, label %done, label %try
done:
  ret void
}

define internal void @os_unlock(ptr %mutex) nounwind {
  store atomic i32 0, ptr %mutex seq_cst, align 4
  ret void
}

; A condition counts its signals.
define internal void @os_wait(ptr %condition, ptr %mutex) nounwind {
  %signals = load atomic i32, ptr %condition seq_cst, align 4
  call void @os_unlock(ptr %mutex)
  call i32 @llvm.wasm.memory.atomic.wait32(ptr %condition, i32 %signals, i64 -1)
  call void @os_lock(ptr %mutex)
  ret void
}

define internal void @os_wake_all(ptr %condition) nounwind {
  atomicrmw add ptr %condition, i32 1 seq_cst
  call i32 @llvm.wasm.memory.atomic.notify(ptr %condition, i32 -1)
  ret void
}
