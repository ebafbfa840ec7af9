//! Work that leaves the main loop's thread.

use std::io;

use tokio::runtime::Handle;

/// A runtime on a thread of its own, for as long as the process lives.
pub fn background(name: &str) -> io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// Runs a blocking read on a thread that ends when it has been idle for a few seconds.
pub async fn off_thread<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(read)
        .await
        .map_err(|error| error.try_into_panic())
    {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // It is cancelled only when the runtime shuts down, which drops this task as well.
        Err(Err(_)) => std::future::pending().await,
    }
}
