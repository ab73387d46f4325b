//! A connection as a stream of bytes.

use crate::{awaiting::run, *};
use std::{
    io::{self, Read, Write},
    thread,
};

const WINDOW: usize = 256 << 10;

fn stream<M: Threading>(connection: Connection<M>) -> Result<ByteStream<M>> {
    let mut stream = ByteStream::new(connection)?;
    stream.set_timeout(Some(LONG));
    Ok(stream)
}

fn streams<M: Threading>(info: &Info) -> Result<(ByteStream<M>, ByteStream<M>)> {
    let (client, server) = connect(&Domain::open_as::<M>(info)?)?;
    Ok((stream(client)?, stream(server)?))
}

#[test]
fn a_slow_reader_gets_every_byte_of_a_writer_that_finishes_and_goes() {
    each_connected(Caps::MSG, |info| {
        let listener = Listener::open(&Domain::open(info)?)?;
        let bytes = pattern(3 << 20, 9);
        let address = listener.address()?;
        thread::scope(|threads| {
            let writer = threads.spawn(|| {
                let domain = Domain::open_as::<Local>(info)?;
                let mut client =
                    stream(Connection::connect(&domain, &address, &[]).wait_timeout(LONG)?)?;
                let mut rest = &bytes[..];
                for len in [1, 7, 32 << 10, 100_000, 0, 4093].into_iter().cycle() {
                    let Some((piece, after)) = rest.split_at_checked(len) else {
                        break;
                    };
                    rest = after;
                    client.write_all(piece)?;
                }
                client.write_all(rest)?;
                client.finish()
            });
            let mut server = stream(
                listener
                    .wait_request(LONG)?
                    .accept(listener.domain(), &[])
                    .wait_timeout(LONG)?,
            )?;
            let mut read = vec![0; bytes.len() - WINDOW / 2];
            read.chunks_mut(5001)
                .try_for_each(|piece| server.read_exact(piece))?;
            thread::sleep(SHORT);
            server.read_to_end(&mut read)?;
            assert!(read == bytes);
            Ok(writer.join().expect("the writer does not panic")?)
        })
    });
}

#[test]
fn a_reader_that_stops_stops_the_writer_and_a_timeout_loses_nothing() {
    each_connected(Caps::MSG, |info| {
        let (mut client, mut server) = streams::<Local>(info)?;
        let bytes = pattern(4 * WINDOW, 3);
        let mut written = 0;
        client.set_timeout(Some(SHORT));
        loop {
            // This takes in all that has come, as any use of the stream does.
            server.flush()?;
            match client.write(&bytes[written..]) {
                Ok(len) => written += len,
                Err(error) if error.kind() != io::ErrorKind::TimedOut => return Err(error.into()),
                Err(_) if written > WINDOW - 4096 => break,
                Err(_) => {}
            }
            assert!(
                written <= WINDOW,
                "{written} bytes were taken and none read"
            );
        }
        let mut read = vec![0; written + 5];
        server.read_exact(&mut read[..written])?;
        client.set_timeout(Some(LONG));
        client.write_all(&bytes[written..][..5])?;
        server.read_exact(&mut read[written..])?;
        assert!(read == bytes[..written + 5]);
        Ok(())
    });
}

#[test]
fn both_sides_can_write_many_small_pieces_before_either_reads() {
    each_connected(Caps::MSG, |info| {
        let (mut client, mut server) = streams::<Shared>(info)?;
        let bytes = pattern(300, 4);
        for side in [&mut client, &mut server] {
            bytes.chunks(1).try_for_each(|byte| side.write_all(byte))?;
        }
        for side in [&mut client, &mut server] {
            let mut read = vec![0; bytes.len()];
            side.read_exact(&mut read)?;
            assert_eq!(read, bytes);
        }
        Ok(())
    });
}

#[test]
fn each_direction_ends_by_itself() {
    each_connected(Caps::MSG, |info| {
        let (mut client, mut server) = streams::<Shared>(info)?;
        client.write_all(b"question")?;
        client.finish()?;
        assert_eq!(
            client.write(b"more").unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
        assert_eq!(io::read_to_string(&mut server)?, "question");
        server.write_all(b"answer")?;
        server.finish()?;
        drop(server);
        assert_eq!(io::read_to_string(&mut client)?, "answer");
        assert_eq!(client.read(&mut [0])?, 0);
        Ok(client.finish()?)
    });
}

#[test]
fn finishing_waits_until_the_peer_has_everything() -> TestResult {
    let (mut client, mut server) = streams::<Shared>(&connected_hints("tcp").first()?)?;
    // More messages than the server has receives for, while it is not in use.
    (0..20).try_for_each(|_| client.write_all(b"x"))?;
    client.set_timeout(Some(SHORT));
    assert_eq!(client.finish().unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert_eq!(io::read_to_string(&mut server)?, "x".repeat(20));
    client.set_timeout(Some(LONG));
    Ok(client.finish()?)
}

#[test]
fn dropping_a_stream_ends_it() -> TestResult {
    let (mut client, mut server) = streams::<Shared>(&connected_hints("tcp").first()?)?;
    client.write_all(b"last words")?;
    drop(client);
    assert_eq!(io::read_to_string(&mut server)?, "last words");
    Ok(server.finish()?)
}

#[test]
fn a_connection_that_breaks_is_not_the_end_of_the_stream() {
    each_connected(Caps::MSG, |info| {
        let (mut client, mut server) = streams::<Shared>(info)?;
        client.write_all(b"half")?;
        client.flush()?;
        client.connection().shutdown()?;
        let mut read = Vec::new();
        assert_eq!(
            server.read_to_end(&mut read).unwrap_err().kind(),
            io::ErrorKind::ConnectionReset
        );
        assert_eq!(read, b"half");
        assert_eq!(
            server.write(b"reply").unwrap_err().kind(),
            io::ErrorKind::BrokenPipe
        );
        Ok(())
    });
}

#[test]
fn a_peer_that_breaks_the_protocol_is_told_apart() -> TestResult {
    let domain = Domain::open(&connected_hints("tcp").first()?)?;
    let frame = |kind, number, credit, len| {
        [
            &[b'S', b'1', kind, number, credit, 0, 0, 0][..],
            &vec![7; len],
        ]
        .concat()
    };
    let cases = [
        (
            "not part of a byte stream",
            vec![b"GET / HTTP/1.1".to_vec()],
        ),
        ("not part of a byte stream", vec![vec![]]),
        ("out of order", vec![frame(0, 1, 0, 1)]),
        ("never spent", vec![frame(1, 0, 1, 0)]),
        ("brings nothing", vec![frame(1, 0, 0, 0)]),
        (
            "overruns the window",
            (0..8).map(|number| frame(0, number, 0, 32_760)).collect(),
        ),
    ];
    for (complaint, messages) in cases {
        let (client, server) = connect(&domain)?;
        let mut server = stream(server)?;
        messages
            .into_iter()
            .try_for_each(|message| client.send(message).delivered().wait().map(drop))?;
        let error = server.read_to_end(&mut Vec::new()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{error}");
        assert_contains(error, complaint);
        drop(client);
    }
    Ok(())
}

#[test]
fn two_tasks_share_a_stream_and_an_echo_comes_back_whole() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};
    each_connected(Caps::MSG, |info| {
        run(async {
            let (client, server) = streams::<Shared>(info)?;
            let (mut from_client, mut to_client) = split(server);
            let (mut reader, mut writer) = split(client);
            let echo = tokio::spawn(async move {
                copy(&mut from_client, &mut to_client).await?;
                to_client.shutdown().await
            });
            let writing = tokio::spawn(async move {
                writer.write_all(&pattern(2 << 20, 6)).await?;
                writer.shutdown().await
            });
            // By then the writer waits for credit, on the receive that the reader is about to
            // watch.
            tokio::time::sleep(SHORT).await;
            let mut read = Vec::new();
            reader.read_to_end(&mut read).await?;
            assert!(read == pattern(2 << 20, 6));
            writing.await??;
            Ok(echo.await??)
        })
    });
}
