//! Nothing binds across domains, although providers allow it.

use crate::*;

#[track_caller]
fn assert_names_both<T>(
    result: Result<T, impl Into<Error>>,
    what: &str,
    theirs: &Domain,
    ours: &Domain,
) {
    let Err(error) = result.map_err(Into::<Error>::into) else {
        panic!("the {what} of another domain was taken")
    };
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    for part in [what.to_owned(), format!("{theirs:?}"), format!("{ours:?}")].iter() {
        assert_contains(&error, part);
    }
    assert_ne!(format!("{theirs:?}"), format!("{ours:?}"));
}

/// Builders of `ours` that have been given an object of `theirs`.
fn mixed(theirs: &Domain, ours: &Domain) -> Result<Vec<(&'static str, EndpointBuilder)>> {
    let queue = CompletionQueue::open(theirs)?;
    let builder = || Endpoint::builder(ours);
    let own = CompletionQueue::open(ours)?;
    Ok(vec![
        (
            "completion queue",
            builder().queue(&own).transmit_queue(&queue),
        ),
        (
            "completion queue",
            builder().queue(&own).receive_queue(&queue),
        ),
        (
            "counter",
            builder().counter(&Counter::open(theirs)?, Counted::SEND),
        ),
        (
            "address vector",
            builder().address_vector(&AddressVector::open(theirs)?),
        ),
    ])
}

#[test]
fn an_endpoint_takes_nothing_of_another_domain() {
    each(Caps::MSG, |info| {
        let ours = Domain::open(info)?;
        for theirs in [
            Domain::open_on(ours.fabric(), info)?,
            Domain::open(&support::info("tcp", Caps::MSG))?,
        ] {
            for (what, builder) in mixed(&theirs, &ours)? {
                assert_names_both(builder.open(), what, &theirs, &ours);
            }
        }
        Ok(())
    });
}

#[test]
fn a_connection_takes_nothing_of_another_domain() {
    each_connected(Caps::MSG, |info| {
        let ours = Domain::open(info)?;
        let theirs = Domain::open(&support::info("sockets", Caps::MSG))?;
        let listener = Listener::open(&ours)?;
        for (what, builder) in mixed(&theirs, &ours)? {
            assert_names_both(
                builder
                    .connect(&listener.address()?, &[])
                    .wait_timeout(LONG),
                what,
                &theirs,
                &ours,
            );
        }
        for (what, builder) in mixed(&theirs, &ours)? {
            let attempt = Connection::connect(&ours, &listener.address()?, &[]);
            assert_names_both(
                builder.accept(listener.wait_request(LONG)?, &[]).wait(),
                what,
                &theirs,
                &ours,
            );
            assert_fails(attempt.wait_timeout(LONG), ErrorKind::Refused, "refused");
        }
        Ok(())
    });
}

#[test]
fn registered_memory_serves_only_its_own_domain() {
    each_connected(Caps::MSG | Caps::RMA, |info| {
        let ours = Domain::open(info)?;
        let theirs = Domain::open(info)?;
        let (client, server) = connect(&ours)?;
        let memory = Memory::<u8>::zeroed(8)?;
        let region = MemoryRegion::new(&theirs, &memory, Access::REMOTE_WRITE)?;
        let pooled = Pool::<u8>::new(&theirs, 1, 8)?
            .take()
            .ok_or("the pool is empty")?;
        assert_names_both(
            client.send(region.slice(..)?).post(),
            "registered",
            &theirs,
            &ours,
        );
        assert_names_both(client.recv(pooled).post(), "registered", &theirs, &ours);
        let counted = MemoryRegion::with_counter(
            &server,
            &memory,
            Access::REMOTE_WRITE,
            &Counter::open(&theirs)?,
        );
        assert_names_both(counted, "counter", &theirs, &ours);
        assert_carries(&client, &server, 8)
    });
}
