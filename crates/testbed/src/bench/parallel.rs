//! Many API requests at once.

/// Calls `work` for each number, from eight clients.
pub fn in_parallel(numbers: std::ops::Range<usize>, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        for client in 0..8 {
            let (numbers, work) = (numbers.clone(), &work);
            scope.spawn(move || numbers.skip(client).step_by(8).for_each(work));
        }
    });
}
