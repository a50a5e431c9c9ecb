//! The process's one pool of threads.
//!
//! A pass is some hundred stages of a few microseconds or more, too short for a pool that sleeps
//! between them. Each thread starts on its own run of a stage's tasks, so that it streams through
//! memory, and then steals from the far end of the others' runs. The caller waits for tasks, never
//! for threads, so a worker that has no core delays nobody unless it holds a task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::simd::Isa;

const MAX_THREADS: usize = 256;
/// A waiting thread looks this many times, a few microseconds in all, before it offers its core.
const SPINS: usize = 200;
/// Long enough to bridge the Python between two draft steps.
const PARK_AFTER: Duration = Duration::from_micros(250);

type Task<'a> = &'a (dyn Fn(usize) + Sync);

#[repr(align(128))]
struct Padded<T>(T);

/// Each thread's unclaimed tasks: the first in the low half, the end in the high half.
static RUNS: [Padded<AtomicU64>; MAX_THREADS] = [const { Padded(AtomicU64::new(0)) }; MAX_THREADS];
static UNFINISHED: Padded<AtomicUsize> = Padded(AtomicUsize::new(0));
static STAGE: Padded<Stage> = Padded(Stage {
    number: AtomicUsize::new(0),
    threads: AtomicUsize::new(0),
    task: AtomicPtr::new(ptr::null_mut()),
    panicked: AtomicBool::new(false),
});
static WORKERS: Mutex<Vec<Thread>> = Mutex::new(Vec::new());

struct Stage {
    number: AtomicUsize,
    threads: AtomicUsize,
    task: AtomicPtr<Task<'static>>,
    panicked: AtomicBool,
}

/// What a pass may run on.
#[derive(Clone, Copy)]
pub struct Cpu {
    pub isa: Isa,
    pub threads: usize,
}

/// One pass's exclusive use of the pool.
pub(crate) struct Turn {
    pub isa: Isa,
    threads: usize,
    workers: MutexGuard<'static, Vec<Thread>>,
}

impl Cpu {
    pub(crate) fn take_turn(self) -> Turn {
        let mut workers = WORKERS.lock().unwrap_or_else(PoisonError::into_inner);
        let wanted = self.threads.clamp(1, MAX_THREADS);
        for index in workers.len() + 1..wanted {
            let builder = thread::Builder::new().name(format!("sdcp-kernel-{index}"));
            // Fewer threads give the same result.
            let Ok(worker) = builder.spawn(move || serve(index)) else {
                break;
            };
            workers.push(worker.thread().clone());
        }
        Turn {
            isa: self.isa,
            threads: wanted.min(workers.len() + 1),
            workers,
        }
    }
}

impl Turn {
    /// Calls `task` once with each number below `tasks`, and returns when all calls have.
    pub fn run(&mut self, tasks: usize, task: impl Fn(usize) + Sync) {
        let threads = self.threads.min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(task);
        }
        assert!(u32::try_from(tasks).is_ok());
        let task: Task = &task;
        let stage = &STAGE.0;
        stage
            .task
            .store(ptr::from_ref(&task).cast_mut().cast(), Relaxed);
        stage.threads.store(threads, Relaxed);
        UNFINISHED.0.store(tasks, Relaxed);
        for (index, run) in RUNS[..threads].iter().enumerate() {
            let [first, end] = [index, index + 1].map(|edge| (tasks * edge / threads) as u64);
            run.0.store(end << 32 | first, Release);
        }
        stage.number.fetch_add(1, Release);
        self.workers[..threads - 1].iter().for_each(Thread::unpark);
        work(0, threads);
        while !spin_until(|| UNFINISHED.0.load(Acquire) == 0) {
            // Whoever holds the last task may be waiting for this core.
            thread::park_timeout(PARK_AFTER / 4);
        }
        assert!(
            !stage.panicked.swap(false, Relaxed),
            "a kernel task panicked"
        );
    }
}

fn serve(index: usize) {
    let stage = &STAGE.0;
    let mut seen = 0;
    loop {
        let called = || stage.number.load(Acquire) != seen && index < stage.threads.load(Relaxed);
        if spin_until(called) {
            seen = stage.number.load(Acquire);
            work(index, stage.threads.load(Relaxed));
        } else {
            thread::park();
        }
    }
}

/// False if the thread should rather sleep.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let mut since = None;
    loop {
        for _ in 0..SPINS {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if since.get_or_insert_with(Instant::now).elapsed() > PARK_AFTER {
            return false;
        }
        thread::yield_now();
    }
}

fn work(index: usize, threads: usize) {
    let mut finished = 0;
    for owner in (index..threads).chain(0..index) {
        while let Some(number) = claim(&RUNS[owner].0, owner == index) {
            // SAFETY: the claim synchronises with the `run` that offered it, which stored this
            // pointer first and keeps the task alive until `UNFINISHED` has counted the claim.
            let task = unsafe { *STAGE.0.task.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| task(number))).is_err() {
                STAGE.0.panicked.store(true, Relaxed);
            }
            finished += 1;
        }
    }
    if finished > 0 {
        UNFINISHED.0.fetch_sub(finished, Release);
    }
}

fn claim(run: &AtomicU64, own: bool) -> Option<usize> {
    let edges = |run: u64| (run as u32 as usize, (run >> 32) as usize);
    let shrink = |run: u64| {
        let (first, end) = edges(run);
        (first < end).then(|| if own { run + 1 } else { run - (1 << 32) })
    };
    let (first, end) = edges(run.fetch_update(AcqRel, Acquire, shrink).ok()?);
    Some(if own { first } else { end - 1 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turn(threads: usize) -> Turn {
        Cpu {
            isa: Isa::Portable,
            threads,
        }
        .take_turn()
    }

    #[test]
    fn every_task_runs_once_whoever_else_wants_the_pool() {
        thread::scope(|scope| {
            for threads in [1, 2, 3, 7] {
                scope.spawn(move || {
                    for tasks in (0..2000).map(|stage| stage % 37) {
                        let calls: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                        turn(threads).run(tasks, |task| {
                            calls[task].fetch_add(1, Relaxed);
                        });
                        assert!(calls.iter().all(|count| count.load(Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    fn parked_workers_wake_and_take_part() {
        for _ in 0..3 {
            let all_present = std::sync::Barrier::new(3);
            turn(3).run(3, |_| {
                all_present.wait();
            });
            thread::sleep(PARK_AFTER * 20);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        assert!(catch_unwind(|| turn(2).run(8, |task| assert_ne!(task, 7))).is_err());
        let sum = AtomicUsize::new(0);
        turn(2).run(8, |task| {
            sum.fetch_add(task, Relaxed);
        });
        assert_eq!(sum.into_inner(), 28);
    }
}
