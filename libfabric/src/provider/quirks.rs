//! The ways in which a provider can differ from libfabric's manual. Each field gives the symptom.
//!
//! Where a provider's `describe` sets one, a comment names the provider's function at fault and the
//! test that covers it. The condition gives the versions; without one, they are all from 1.17 to
//! 2.6.

/// What to expect of one provider, in one version of libfabric. The default is a provider that
/// follows the manual.
#[derive(Debug, Clone, Default)]
pub(crate) struct Quirks {
    // Discovery and domains.
    /// Why its domains are refused, with what to use instead.
    pub(crate) refusal: Option<&'static str>,
    /// The variables that it is to find as a fabric opens.
    pub(super) fabric_parameters: Option<fn() -> Vec<super::parameters::Parameter>>,
    /// It reaches only processes on this host.
    pub(crate) host_only: bool,
    /// Offered `FI_MR_VIRT_ADDR`, it lets peers access memory without checking key or bounds.
    pub(crate) unchecked_virtual_addresses: bool,
    /// libfabric lists this fabric first, but another of the same provider suits more programs.
    pub(crate) second_choice: bool,
    /// Of its entries, the one with the widest tags comes first, and carries no immediate data.
    pub(crate) lists_dataless_first: bool,
    /// Its automatic progress is a thread, which needs the provider's locks.
    pub(crate) has_progress_thread: bool,
    /// It drops the address vector's lock under `FI_PROGRESS_CONTROL_UNIFIED`.
    pub(crate) unifies_control_progress: bool,
    /// Under `FI_THREAD_COMPLETION`, that drops only the locks of what is bound to what.
    pub(crate) unifies_only_bindings: bool,
    /// Under `FI_THREAD_COMPLETION`, a reliable domain crashes on a queue that no endpoint is bound
    /// to yet.
    pub(crate) splits_completion_domains: bool,
    /// Its first domain installs a fork handler, which may abort; see `fork`.
    pub(crate) handles_fork: bool,
    /// Asked for an interface older than 1.18, it aborts on a newer device that has no RDMA.
    pub(crate) assumes_rdma_of_newer_parts: bool,
    /// Its first endpoint takes `SIGINT` and `SIGTERM`; see `signals`.
    pub(crate) takes_signals: bool,
    /// A query that it does not match frees a global that its endpoints use, until the next one
    /// that it matches.
    pub(crate) is_undone_by_a_miss: bool,

    // Addresses.
    /// It gives an unknown sender the first address in the vector.
    pub(crate) blames_first_peer: bool,
    /// Inserting the name of an endpoint that does not exist crashes it, or makes that an alias of
    /// the next peer.
    pub(crate) needs_live_peers: bool,
    /// An endpoint is a file of its name, and from 2.x enabling one crashes if that cannot be made.
    pub(crate) names_files: bool,
    /// It has an shm endpoint behind each of its own, for its neighbours; see `efa::shm_vector`.
    pub(crate) borrows_shm: bool,
    /// It still transmits through that to a neighbour that does.
    pub(crate) transmits_to_foreign_shm: bool,
    /// An endpoint crashes on a long reply from a peer whose mapping it was lent, if it spoke
    /// first.
    pub(crate) mislocates_neighbours: bool,
    /// `fi_av_insert` takes the characters of a string address, where the manual has a pointer to
    /// them.
    pub(crate) takes_strings_in_place: bool,
    /// Its source addresses are wrong.
    pub(crate) misreports_sources: bool,
    /// With more peers than this, closing the vector hangs.
    pub(crate) most_peers: Option<usize>,

    // Lost peers.
    /// It does not always say that a peer has gone, so this is asked; see `engine::patrol`.
    pub(crate) probe: Option<super::liveness::MakeProbe>,
    /// The same, where only its device can ask; see `efa::probe`.
    pub(crate) is_probed_by_device: bool,
    /// Only a completion may show that a peer on another host has been alive.
    pub(crate) learns_of_peers_by_contact: bool,
    /// It says `FI_ENOENT`, not `FI_EAGAIN`, while nothing listens at a peer's address.
    pub(crate) fails_before_server: bool,
    /// Once a peer has gone, it never again touches the buffers of that one's operations, though it
    /// may not end them.
    pub(crate) lets_go_of_lost_peers: bool,

    // Queues and counters.
    /// It has no descriptor that a wait can sleep on.
    pub(crate) has_no_descriptor: bool,
    /// A closed endpoint stays in its queues' wait sets, so `fi_trywait` then uses freed memory.
    pub(crate) stays_in_wait_sets: bool,
    /// A small completion queue loses nothing.
    pub(crate) survives_full_queue: bool,
    /// It aborts on an error that belongs to no operation, unless an event queue is bound.
    pub(crate) needs_event_queue: bool,
    /// An endpoint whose queues were read before it was enabled never receives; see `efa::priming`.
    pub(crate) primes_queues_once: bool,
    /// An endpoint's device refuses every packet until its first poll.
    pub(crate) receives_once_polled: bool,
    /// Its counters can miss an injected write.
    pub(crate) miscounts_injected_writes: bool,
    /// It reports reads, writes or atomics on the queue of receives.
    pub(crate) reports_on_receive_queue: bool,
    /// Its counters miss remote accesses that carry no immediate data.
    pub(crate) miscounts_remote_access: bool,

    // Operations.
    /// Injecting is as good as sending: the message is at the peer when the call returns.
    pub(crate) injects_at_once: bool,
    /// A message longer than its buffer hangs it, breaks later messages, or is cut without notice.
    pub(crate) mishandles_truncation: bool,
    /// Though it needs registered buffers, it takes the sink as it is, and registers what a message
    /// fills of that.
    pub(crate) registers_sink_itself: bool,
    /// It says `FI_ENOMEM` when its receive queue is full.
    pub(crate) full_is_out_of_memory: bool,
    /// It takes any number of transmits, whatever the size of its queue.
    pub(crate) is_never_full: bool,
    /// With its queue full, it may say that it has taken a transmit, and drop it.
    pub(crate) drops_transmits_when_full: bool,
    /// With this many transmits unanswered in a domain, it starts no other, to any peer; see
    /// `places`.
    pub(crate) transmits_per_domain: Option<usize>,
    /// It has no `fi_cancel`; see `engine::landing`.
    pub(crate) cannot_cancel: bool,
    /// The same, of its datagram endpoints.
    pub(crate) cannot_cancel_datagrams: bool,
    /// A message that came early loses its immediate data; see `sockets::early`.
    pub(crate) misreports_early_messages: bool,
    /// A sender that is not in the address vector matches a receive from any peer; see
    /// `sockets::roster`.
    pub(crate) strangers_match_any_source: bool,
    /// A connection that is no peer's stops it; see `sockets::gate`.
    pub(crate) trusts_connections: bool,
    /// See `rxd::repairs`.
    pub(crate) needs_repairs: bool,
    /// Operations marked `FI_MORE` never start, or are lost, if the next is refused or does not go
    /// through the device.
    pub(crate) strands_batches: bool,
    /// It does not count its queue's room, so a batch that outgrows that is lost whole.
    pub(crate) loses_overlong_batches: bool,
    /// It says `FI_EIO` when a peer has gone.
    pub(crate) lost_peer_is_io_error: bool,
    /// It crashes, or waits for ever, when a connection ends; see `provider::rxm`.
    pub(crate) needs_guard: bool,
    /// It says `FI_EOTHER` to a receive that takes a long message whose connection has broken.
    pub(crate) lost_sender_is_other_error: bool,
    /// An untagged receive takes a message from any peer, whichever it names.
    pub(crate) ignores_untagged_source: bool,
    /// An early message blocks its connection, unless the provider keeps it; see `engine::early`.
    pub(crate) blocks_on_early_messages: bool,
    /// A tagged receive can take an early message of another endpoint of the domain, which then
    /// fills its buffer.
    pub(crate) shares_early_messages: bool,
    /// It matches a message that came early by the mask of some former receive, not by that of the
    /// one being posted.
    pub(crate) mixes_up_masks: bool,
    /// A tagged message on a connection crashes the receiver.
    pub(crate) has_no_tags_on_connections: bool,
    /// It accepts `FI_MATCH_COMPLETE`, and completes earlier.
    pub(crate) ignores_match_complete: bool,
    /// It hands a neighbour's atomic to shm, which overruns its stack on more than so many bytes,
    /// or half to compare.
    pub(crate) longest_atomic: Option<usize>,
    /// A write with immediate data takes no other flag but `FI_INJECT`.
    pub(crate) writes_data_only_plainly: bool,
    /// It refuses or drops an atomic's immediate data.
    pub(crate) has_no_data_on_atomics: bool,
    /// An atomic that completes on delivery, and does not fetch, frees a buffer twice; later
    /// transfers then mix.
    pub(crate) breaks_on_delivered_atomics: bool,
    /// An atomic that fetches crashes it, unless it can be sent at once.
    pub(crate) breaks_on_fetching_atomics: bool,
    /// Under selective completion, only the calls that take flags can ask for a completion.
    pub(crate) ignores_default_completion: bool,
    /// Left to register buffers itself, it hangs on one that is read-only, and crashes on one that
    /// is empty.
    pub(crate) registers_badly: bool,
    /// It copies a message below this length through packets of its own, and registers a receive's
    /// buffer if it must.
    pub(crate) copies_messages_below: usize,
    /// With `FI_ATOMIC` it files every region by key, and those that allow no remote access all
    /// have the same.
    pub(crate) confuses_local_regions: bool,
    /// Inserting a peer crashes on an early message whose sender it has not noted, and it notes that
    /// only with `FI_DIRECTED_RECV`.
    pub(crate) must_note_senders: bool,
    /// Unless they have this flag, registrations of one memory share a key, which stays good after
    /// they have closed.
    pub(crate) uncached_flag: u64,
    /// It looks for a region that was registered as a dma-buf at the wrong address, and has no use
    /// for the descriptor.
    pub(crate) misplaces_dmabufs: bool,
    /// A read of no bytes never completes.
    pub(crate) loses_empty_reads: bool,
    /// A transmit of no bytes that completes on delivery never does, and holds up later ones.
    pub(crate) loses_empty_deliveries: bool,
    /// It reports the first packet that failed while others still use the buffer.
    pub(crate) errors_precede_release: bool,
    /// Its own codes for a peer that cannot be reached, which some versions report as `FI_EIO`.
    pub(crate) unreachable_codes: &'static [i32],
    /// Its own code for a key or a range that the target's device refused.
    pub(crate) refusal_code: Option<i32>,
    /// A message that came early has its immediate data, but not the flag that says so.
    pub(crate) unflags_early_data: bool,
    /// See `efa::early_packet`.
    pub(crate) frees_early_packets_twice: bool,
    /// See `efa::stale_links`.
    pub(crate) leaves_stale_links: bool,
    /// A domain may open although one of its threads has not started, and then never closes.
    pub(crate) overlooks_failed_threads: bool,
    /// The usual reason why a peer cannot be reached.
    pub(crate) unreachable_hint: Option<&'static str>,
    /// Its collectives are libfabric's own, made of tagged messages; see `collective::steps`.
    pub(crate) has_software_collectives: bool,

    // Connections.
    /// It waits without end for the rest of a connection request, and serves nobody meanwhile.
    pub(crate) waits_for_half_requests: bool,
    /// A request that an endpoint was made from is freed only by accepting or rejecting it.
    pub(crate) keeps_request_until_accepted: bool,
    /// It says `FI_EINVAL` to an endpoint for a request whose sender has given up.
    pub(crate) calls_stale_requests_invalid: bool,
    /// A thread of its own sends rejections, and drops those that are left when the listener
    /// closes.
    pub(crate) rejects_later: bool,
    /// `fi_shutdown` closes a descriptor that it closes again later, when the number may be
    /// another's.
    pub(crate) cannot_shut_down: bool,
    /// It reports the peer's shutdown ahead of the messages that it has kept, and leaves receives
    /// posted.
    pub(crate) keeps_messages_after_shutdown: bool,

    // Multi-receive and peek.
    /// Why its multi-receive buffers cannot be used.
    pub(crate) multi_receive_fault: Option<&'static str>,
    /// A message longer than the rest of a multi-receive buffer makes it write past the end.
    pub(crate) overruns_multi_receive: bool,
    /// Cancelling a multi-receive buffer races with its progress thread, which then frees the
    /// record twice.
    pub(crate) multi_receive_needs_manual_progress: bool,
    /// Setting `FI_OPT_MIN_MULTI_RECV` before `fi_enable` crashes it.
    pub(crate) sets_multi_receive_once_enabled: bool,
    /// Why it cannot peek.
    pub(crate) peek_fault: Option<&'static str>,
    /// It refuses or ignores `FI_DISCARD`.
    pub(crate) has_no_discard: bool,
    /// Why it cannot claim what it has peeked at.
    pub(crate) claim_fault: Option<&'static str>,
    /// `claim_fault` applies only to a domain with `FI_COLLECTIVE` or `FI_HMEM`.
    pub(crate) claims_on_plain_domains: bool,

    // Contexts and triggers.
    /// Contexts, and the endpoints of a shared one, keep pointers into each other, which any
    /// progress follows.
    pub(crate) contexts_close_together: bool,
    /// A shared receive context cannot be bound to a queue, so cancelling one of its receives
    /// reports nothing.
    pub(crate) shared_receive_has_no_queue: bool,
    /// Why its shared transmit context cannot be used.
    pub(crate) shared_transmit_fault: Option<&'static str>,
    /// Above this, a trigger's threshold wraps around.
    pub(crate) largest_threshold: Option<u64>,
    /// It counts an injected send under the lock that a triggered transmit of that endpoint then
    /// takes.
    pub(crate) deadlocks_on_own_sends: bool,

    // Closing.
    /// Discarding a message, as closing does to those that are unread, writes to a wrong place in
    /// its sender's memory.
    pub(crate) discards_into_sender: bool,
    /// Endpoints of one process use each other's mappings; see `neighbours`.
    pub(crate) lends_mappings: bool,
    /// Where it emulates remote access, a peer's transfer that meets a closed region crashes the
    /// target; see `efa::key_map`.
    pub(crate) cannot_close_reachable_regions: bool,
    /// A peer's transfer of more than so many bytes can go in steps, each of which reads the
    /// region's record.
    pub(crate) uses_closed_regions_above: Option<usize>,
    /// With a send, write or atomic unfinished, closing hangs, crashes, or leaves the buffer in the
    /// peer's reach.
    pub(crate) cannot_close_on_transmit: bool,
    /// Its progress thread, if it runs one, takes acknowledgements into a context that closing has
    /// freed.
    pub(super) closing_races_with_thread: bool,
    /// `cannot_close_on_transmit` goes for an inject too, whose end nothing reports.
    pub(crate) cannot_close_on_inject: bool,
    /// Closing over an atomic, or a send that is too long to inject, can crash the peer as it
    /// answers.
    pub(crate) cannot_close_on_request: bool,
    /// Closing in the middle of a tagged message that no receive awaits makes the peer free its
    /// record twice.
    pub(crate) cannot_close_on_long_tagged_send: bool,
    /// Closing reads the inner endpoint that it has just freed; see `efa::inner_endpoint`.
    pub(crate) reads_freed_endpoint: bool,
    /// Closing also hangs on the greeting that a refused transmit sent.
    pub(crate) closes_after_every_packet: bool,
    /// Once a receive has failed in the middle of its message, closing crashes.
    pub(crate) cannot_close_on_failed_receive: bool,
    /// With a message claimed, and neither received nor discarded, closing crashes.
    pub(crate) cannot_close_on_claim: bool,
    /// With a receive or read unfinished, closing crashes, or leaves the buffer in the peer's
    /// reach.
    pub(crate) cannot_close_on_receive: bool,
}

impl Quirks {
    /// The names of those that are set, for the log.
    pub(crate) fn list(&self) -> String {
        let text = format!("{self:#?}");
        let set = text.lines().filter_map(|line| {
            line.trim()
                .strip_suffix(": true,")
                .or(line.trim().strip_suffix(": Some("))
        });
        set.collect::<Vec<_>>().join(", ")
    }
}
