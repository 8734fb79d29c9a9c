//! A producer and a consumer share one buffer: `cargo run --example ipc`.
//!
//! The program starts itself again as the consumer, and sends it the handle through a pipe.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use streampool::{Pool, ShareHandle};

fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().nth(1).as_deref() == Some("consume") { consume() } else { produce() }
}

fn produce() -> Result<(), Box<dyn Error>> {
    let device = streampool::default_device()?;
    let pool = Pool::builder(&device).shareable(true).build()?;
    let queue = device.create_queue()?;

    let mut buffer = pool.alloc(&queue, 64 << 20)?;
    buffer.fill(42)?;
    let handle = buffer.export()?; // does not wait for the fill
    println!("producer: exported {buffer:?}");

    let mut command = Command::new(std::env::current_exe()?);
    let mut consumer = command.arg("consume").stdin(Stdio::piped()).spawn()?;
    consumer.stdin.take().ok_or("no pipe")?.write_all(handle.as_bytes())?;
    if !consumer.wait()?.success() {
        return Err("the consumer failed".into());
    }

    while pool.is_open(&handle)? {
        std::thread::yield_now();
    }
    let mut answer = [0; 6];
    buffer.read(0, &mut answer)?;
    println!("producer: the consumer wrote {:?}", str::from_utf8(&answer)?);
    assert_eq!(&answer, b"thanks");
    Ok(())
}

fn consume() -> Result<(), Box<dyn Error>> {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let handle = ShareHandle::from_bytes(&bytes)?;

    // Ordinals differ between processes, so the handle says which device it is for.
    let devices = handle.backend().parse::<streampool::Backend>()?.platform()?.devices();
    let device = devices.iter().find(|device| handle.is_for(device)).ok_or("no such device")?;
    let queue = device.create_queue()?;

    // SAFETY: the producer leaves the buffer alone until it is closed here.
    let mut import = unsafe { device.open(&queue, &handle) }?; // `queue` waits for the fill
    let mut last = [0];
    import.read(import.size() - 1, &mut last)?;
    println!("consumer: opened {import:?}, which ends with {}", last[0]);
    assert_eq!(last, [42]);
    import.write(0, b"thanks")?;

    drop(import); // takes effect after the work on `queue`
    Ok(device.synchronize()?) // so that the close is sent before this process ends
}
