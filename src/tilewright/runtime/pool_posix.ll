; What the pool asks of Linux and macOS.

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @getpid()
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

define internal ptr @os_allocate(i64 %alignment, i64 %size) nounwind {
  %memory = call ptr @aligned_alloc(i64 %alignment, i64 %size)
  ret ptr %memory
}

define internal void @os_free(ptr %memory) nounwind {
  call void @free(ptr %memory)
  ret void
}

define internal i32 @os_process() nounwind {
  %pid = call i32 @getpid()
  ret i32 %pid
}

define internal void @os_yield() nounwind {
  call i32 @sched_yield()
  ret void
}

define internal i64 @os_nanoseconds() nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 CLOCK_MONOTONIC, ptr %time)
  %fraction.p = getelementptr { i64, i64 }, ptr %time, i64 0, i32 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.p
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

define internal i1 @os_start(ptr %handle.p, i64 %stack, ptr %function, ptr %argument) nounwind {
  %attributes = alloca [16 x i64]
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 %stack)
  %status = call i32 @pthread_create(ptr %handle.p, ptr %attributes, ptr %function, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %status, 0
  ret i1 %created
}

define internal void @os_join(ptr %handle) nounwind {
  call i32 @pthread_join(ptr %handle, ptr null)
  ret void
}

define internal void @os_prepare(ptr %mutex, ptr %condition) nounwind {
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @os_lock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_lock(ptr %mutex)
  ret void
}

define internal void @os_unlock(ptr %mutex) nounwind {
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @os_wait(ptr %condition, ptr %mutex) nounwind {
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  ret void
}

define internal void @os_wake_all(ptr %condition) nounwind {
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}
