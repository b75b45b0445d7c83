; The thread pool. It is LLVM IR so that running a model needs no C compiler.
;
; A caller opens a region by making `epoch` odd, works on it, and closes it by making `epoch` even.
; A worker joins by raising `inside` and only then reading `epoch` again; the caller closes and only
; then reads `inside`. So either the worker sees a closed region or the caller waits for it, and a
; worker that is asleep or descheduled delays nobody: its share is stolen.
;
; pool.py appends @relax, the architecture's hint for a spin loop, and the system's @os_ functions.

; Fields that different threads write lie 128 bytes apart: a line on Apple's CPUs, a pair on x86.
%Pool = type {
  [16 x i64],   ; 0 %Setup, which is only read once the workers run
  [16 x i64],   ; 1 busy: a caller owns the pool
  [16 x i64],   ; 2 %Region, on which idle workers spin
  [16 x i64],   ; 3 inside: the workers in the region
  [16 x i64],   ; 4 asleep: some worker may be waiting on the condition
  [16 x i64],   ; 5 a mutex
  [16 x i64],   ; 6 a condition
  [0 x %Share]  ; 7 one for each thread
}
%Setup = type { i64, i32, i64 }                  ; threads, owner's pid (0 until started), workers
%Region = type { i64, ptr, ptr, i64 }            ; epoch (-2 to stop), task, closure, chunk
%Share = type { i64, i64, ptr, i64, ptr, [11 x i64] }  ; next, end, pool, thread, its handle

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; ---- Life cycle

; Null if there is no memory.
define ptr @tw_pool_create(i64 %threads) nounwind {
  %size.p = getelementptr %Pool, ptr null, i64 0, i32 7, i64 %threads
  %size = ptrtoint ptr %size.p to i64
  %pool = call ptr @os_allocate(i64 128, i64 %size)
  %failed = icmp eq ptr %pool, null
  br i1 %failed, label %done, label %fill
fill:
  store i64 %threads, ptr %pool
  call void @tw_pool_reset(ptr %pool)
  br label %done
done:
  ret ptr %pool
}

; Become an idle pool with no workers yet. A forked child does this in place, whatever state the
; parent's threads left behind, so every context that points here stays good.
define void @tw_pool_reset(ptr %pool) nounwind {
  %owner.p = getelementptr %Setup, ptr %pool, i64 0, i32 1
  store i32 0, ptr %owner.p
  %state = getelementptr %Pool, ptr %pool, i64 0, i32 1
  call void @llvm.memset.p0.i64(ptr %state, i8 0, i64 768, i1 false)  ; fields 1 to 6
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 6
  call void @os_prepare(ptr %mutex, ptr %condition)
  ret void
}

; Join the workers, if this process started any, and free the pool.
define void @tw_pool_destroy(ptr %pool) nounwind {
entry:
  %owner.p = getelementptr %Setup, ptr %pool, i64 0, i32 1
  %owner = load i32, ptr %owner.p
  %pid = call i32 @os_process()
  %ours = icmp eq i32 %owner, %pid
  br i1 %ours, label %stop, label %done
stop:
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store atomic i64 -2, ptr %region seq_cst, align 8
  call void @wake(ptr %pool)
  %workers.p = getelementptr %Setup, ptr %pool, i64 0, i32 2
  %workers = load i64, ptr %workers.p
  br label %next
next:
  %thread = phi i64 [%workers, %stop], [%before, %join]
  %more = icmp sgt i64 %thread, 0
  br i1 %more, label %join, label %done
join:
  %handle.p = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 4
  %handle = load ptr, ptr %handle.p
  call void @os_join(ptr %handle)
  %before = sub i64 %thread, 1
  br label %next
done:
  call void @os_free(ptr %pool)
  ret void
}

; Start the workers. If the system refuses some, the others steal their shares.
define internal void @start(ptr %pool, i64 %threads) nounwind {
entry:
  br label %next
next:
  %workers = phi i64 [0, %entry], [%thread, %create]
  %thread = add i64 %workers, 1
  %more = icmp slt i64 %thread, %threads
  br i1 %more, label %create, label %done
create:
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread
  %pool.p = getelementptr %Share, ptr %share, i64 0, i32 2
  %thread.p = getelementptr %Share, ptr %share, i64 0, i32 3
  %handle.p = getelementptr %Share, ptr %share, i64 0, i32 4
  store ptr %pool, ptr %pool.p
  store i64 %thread, ptr %thread.p
  ; As much stack as the caller has: macOS and musl give a thread far less.
  %created = call i1 @os_start(ptr %handle.p, i64 8388608, ptr @worker, ptr %share)
  br i1 %created, label %next, label %done
done:
  %workers.p = getelementptr %Setup, ptr %pool, i64 0, i32 2
  store i64 %workers, ptr %workers.p
  %pid = call i32 @os_process()
  %owner.p = getelementptr %Setup, ptr %pool, i64 0, i32 1
  store i32 %pid, ptr %owner.p
  ret void
}

; ---- The caller

define void @tw_parallel_for(ptr %pool, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %empty = icmp sle i64 %count, 0
  br i1 %empty, label %done, label %size
size:
  %threads = load i64, ptr %pool
  %useful = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %single = icmp eq i64 %useful, 1
  br i1 %single, label %alone, label %claim
claim:
  %busy.p = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %busy = atomicrmw xchg ptr %busy.p, i64 1 acquire
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %claimed, label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done
claimed:
  %owner.p = getelementptr %Setup, ptr %pool, i64 0, i32 1
  %owner = load i32, ptr %owner.p
  %started = icmp ne i32 %owner, 0
  br i1 %started, label %run, label %first
first:
  call void @start(ptr %pool, i64 %threads)
  br label %run
run:
  call void @run_region(ptr %pool, ptr %task, ptr %closure, i64 %count, i64 %threads)
  store atomic i64 0, ptr %busy.p release, align 8
  br label %done
done:
  ret void
}

define internal void @run_region(ptr %pool, ptr %task, ptr %closure, i64 %count, i64 %threads) nounwind {
entry:
  %even = udiv i64 %count, %threads
  %extra = urem i64 %count, %threads
  br label %deal
deal:  ; The same thread gets the same part of every range, so its data stays in its cache.
  %thread = phi i64 [0, %entry], [%following, %deal]
  %begin = phi i64 [0, %entry], [%end, %deal]
  %longer = icmp ult i64 %thread, %extra
  %one = zext i1 %longer to i64
  %length = add i64 %even, %one
  %end = add i64 %begin, %length
  %next.p = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 0
  %end.p = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %thread, i32 1
  store i64 %begin, ptr %next.p
  store i64 %end, ptr %end.p
  %following = add i64 %thread, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %deal, label %open
open:
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %task.p = getelementptr %Region, ptr %region, i64 0, i32 1
  %closure.p = getelementptr %Region, ptr %region, i64 0, i32 2
  %chunk.p = getelementptr %Region, ptr %region, i64 0, i32 3
  %eighth = lshr i64 %even, 3
  %chunk = call i64 @llvm.smax.i64(i64 %eighth, i64 1)
  store ptr %task, ptr %task.p
  store ptr %closure, ptr %closure.p
  store i64 %chunk, ptr %chunk.p
  atomicrmw add ptr %region, i64 1 seq_cst
  %asleep.p = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %asleep = load atomic i64, ptr %asleep.p seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %work, label %rouse
rouse:
  call void @wake(ptr %pool)
  br label %work
work:
  call void @work(ptr %pool, i64 0)
  atomicrmw add ptr %region, i64 1 seq_cst
  %inside.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  br label %wait
wait:
  %spins = phi i32 [1, %work], [%spun, %pause], [1, %yield]
  %inside = load atomic i64, ptr %inside.p seq_cst, align 8
  %finished = icmp eq i64 %inside, 0
  br i1 %finished, label %done, label %pause
pause:
  call void @relax()
  %spun = add i32 %spins, 1
  %patient = icmp ult i32 %spun, 1024
  br i1 %patient, label %wait, label %yield
yield:  ; The worker that we wait for may need this very core.
  call void @os_yield()
  br label %wait
done:
  ret void
}

define internal void @wake(ptr %pool) nounwind {
  %asleep.p = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 6
  call void @os_lock(ptr %mutex)
  store atomic i64 0, ptr %asleep.p seq_cst, align 8
  call void @os_unlock(ptr %mutex)
  call void @os_wake_all(ptr %condition)
  ret void
}

; ---- Every thread

; Take chunks of our own share until it is empty, then of each other share in turn.
define internal void @work(ptr %pool, i64 %thread) nounwind {
entry:
  %threads = load i64, ptr %pool
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %task.p = getelementptr %Region, ptr %region, i64 0, i32 1
  %closure.p = getelementptr %Region, ptr %region, i64 0, i32 2
  %chunk.p = getelementptr %Region, ptr %region, i64 0, i32 3
  %task = load ptr, ptr %task.p
  %closure = load ptr, ptr %closure.p
  %chunk = load i64, ptr %chunk.p
  %quarter = lshr i64 %chunk, 2
  %least = call i64 @llvm.smax.i64(i64 %quarter, i64 1)
  br label %visit
visit:
  %victim = phi i64 [%thread, %entry], [%wrapped, %leave]
  %next.p = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %victim, i32 0
  %end.p = getelementptr %Pool, ptr %pool, i64 0, i32 7, i64 %victim, i32 1
  %end = load i64, ptr %end.p
  br label %look
look:  ; A plain read first, so that passing an empty share does not take its line away.
  %next = load atomic i64, ptr %next.p monotonic, align 8
  %left = sub i64 %end, %next
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %take, label %leave
take:  ; The last chunks shrink, so the threads finish closer together.
  %half = lshr i64 %left, 1
  %capped = call i64 @llvm.smin.i64(i64 %half, i64 %chunk)
  %length = call i64 @llvm.smax.i64(i64 %capped, i64 %least)
  %begin = atomicrmw add ptr %next.p, i64 %length monotonic
  %won = icmp slt i64 %begin, %end
  br i1 %won, label %run, label %leave
run:
  %wanted = add i64 %begin, %length
  %stop = call i64 @llvm.smin.i64(i64 %wanted, i64 %end)
  call void %task(ptr %closure, i64 %begin, i64 %stop, i64 %thread)
  br label %look
leave:
  %following = add i64 %victim, 1
  %past = icmp eq i64 %following, %threads
  %wrapped = select i1 %past, i64 0, i64 %following
  %home = icmp eq i64 %wrapped, %thread
  br i1 %home, label %done, label %visit
done:
  ret void
}

; ---- The workers

define internal ptr @worker(ptr %share) nounwind {
entry:
  %pool.p = getelementptr %Share, ptr %share, i64 0, i32 2
  %thread.p = getelementptr %Share, ptr %share, i64 0, i32 3
  %pool = load ptr, ptr %pool.p
  %thread = load i64, ptr %thread.p
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %inside.p = getelementptr %Pool, ptr %pool, i64 0, i32 3
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%epoch, %changed], [%current, %leave]
  %epoch = call i64 @await_change(ptr %pool, i64 %seen)
  %open = trunc i64 %epoch to i1
  br i1 %open, label %join, label %changed
changed:
  %stopped = icmp eq i64 %epoch, -2
  br i1 %stopped, label %done, label %idle
join:
  atomicrmw add ptr %inside.p, i64 1 seq_cst
  %again = load atomic i64, ptr %region seq_cst, align 8
  %still = trunc i64 %again to i1
  br i1 %still, label %work, label %leave
work:
  call void @work(ptr %pool, i64 %thread)
  br label %leave
leave:  ; Only an epoch that we worked on counts as seen: `again` might be the order to stop.
  %current = phi i64 [%epoch, %join], [%again, %work]
  atomicrmw sub ptr %inside.p, i64 1 release
  br label %idle
done:
  ret ptr null
}

; Return the epoch once it differs from `seen`. Spinning for 1.5 ms bridges the gaps between regions
; and between runs in a loop; after that we sleep.
define internal i64 @await_change(ptr %pool, i64 %seen) nounwind {
entry:
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  br label %watch
watch:
  %spins = phi i32 [0, %entry], [%spun, %pause], [0, %yield], [0, %sleep]
  %since = phi i64 [0, %entry], [%since, %pause], [%began, %yield], [0, %sleep]
  %epoch = load atomic i64, ptr %region monotonic, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %pause, label %done
pause:
  call void @relax()
  %spun = add i32 %spins, 1
  %patient = icmp ult i32 %spun, 512
  br i1 %patient, label %watch, label %yield
yield:  ; The caller may be waiting for this very core.
  call void @os_yield()
  %now = call i64 @os_nanoseconds()
  %fresh = icmp eq i64 %since, 0
  %began = select i1 %fresh, i64 %now, i64 %since
  %waited = sub i64 %now, %began
  %brief = icmp ult i64 %waited, 1500000
  br i1 %brief, label %watch, label %sleep
sleep:
  call void @doze(ptr %pool, i64 %seen)
  br label %watch
done:
  ret i64 %epoch
}

; We set `asleep` and then read `epoch`; a caller does the opposite. So no wake-up is lost.
define internal void @doze(ptr %pool, i64 %seen) nounwind {
  %region = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %asleep.p = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 6
  call void @os_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep.p seq_cst, align 8
  %epoch = load atomic i64, ptr %region seq_cst, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %wait, label %done
wait:
  call void @os_wait(ptr %condition, ptr %mutex)
  br label %done
done:
  call void @os_unlock(ptr %mutex)
  ret void
}
