package worker

import (
	"time"

	"k8s.io/klog/v2"

	"deckhand/agent/internal/pod/checkpoint"
	"deckhand/agent/internal/podstate"
)

const (
	// checkpointDelay is how long a write that is not urgent is put off. A pod
	// that is deleted within that time costs no write at all.
	checkpointDelay = time.Second
	// checkpointRetry is the delay after a write that failed.
	checkpointRetry = time.Minute
)

// A checkpointer schedules the writing of the pod's checkpoint. One write runs at a time.
type checkpointer struct {
	dueAt   time.Time     // of the next write; zero if the stored checkpoint is current
	next    chan struct{} // closed when the next write has ended
	urgent  bool          // actions must wait for the next write
	running chan struct{} // closed when the write in progress has ended; nil if there is none
	results []chan error  // each gets the result of the next write, and has room for it
}

// checkpointNow has the checkpoint written at once. A stop or a removal that
// begins after this call waits for the write.
func (s *state) checkpointNow() {
	s.checkpointer.schedule(0)
	s.checkpointer.urgent = true
}

// checkpointSoon has the checkpoint written within checkpointDelay.
func (s *state) checkpointSoon() { s.checkpointer.schedule(checkpointDelay) }

func (c *checkpointer) schedule(delay time.Duration) {
	if at := time.Now().Add(delay); c.dueAt.IsZero() || at.Before(c.dueAt) {
		c.dueAt = at
	}
	if c.next == nil {
		c.next = make(chan struct{})
	}
}

// checkpointWritten returns a channel that is closed once every urgent change
// has been written, or has failed to be. It is nil if no write is outstanding.
func (s *state) checkpointWritten() <-chan struct{} {
	if s.checkpointer.urgent && s.checkpointPending() {
		return s.checkpointer.next
	}
	return s.checkpointer.running
}

// checkpointPending reports whether a write is scheduled and still of use. A
// pod that was never admitted, or whose files are being removed, gets none.
func (s *state) checkpointPending() bool {
	beingRemoved := s.Deleted && s.stage >= podstate.Stopped
	return !s.checkpointer.dueAt.IsZero() && s.Admitted && !beingRemoved
}

func (s *state) writeCheckpointIfDue() {
	if !s.checkpointPending() || s.checkpointer.running != nil {
		return
	}
	if time.Now().Before(s.checkpointer.dueAt) {
		s.wakeBy(s.checkpointer.dueAt)
		return
	}
	done, results := s.checkpointer.next, s.checkpointer.results
	write := s.checkpointWrite()
	s.checkpointer = checkpointer{running: done}
	s.children.Go(func() {
		err := write()
		close(done)
		for _, result := range results {
			result <- err
		}
		s.inbox.Send(func(s *state) {
			s.checkpointer.running = nil
			if err != nil {
				s.checkpointer.schedule(checkpointRetry)
			}
		})
	})
}

// checkpointAtExit makes the write that was put off, since the agent is exiting.
// The worker's other goroutines must have ended.
func (s *state) checkpointAtExit() {
	for _, action := range s.running {
		if action.postStartDone != "" { // The loop may have ended before the message came.
			s.setPostStartPending(action.postStartDone, false)
		}
	}
	if s.checkpointPending() {
		write := s.checkpointWrite()
		_ = write() // It logs its error.
	}
}

// checkpointWrite returns a function that writes the checkpoint as it is now.
// Any goroutine may call it.
func (s *state) checkpointWrite() func() error {
	uid := s.spec.UID
	entry := checkpoint.Entry{Namespace: s.spec.Namespace, Name: s.spec.Name, Checkpoint: s.Checkpoint}
	return func() error {
		err := s.deps.Checkpoints.Save(uid, entry)
		if err != nil {
			klog.FromContext(s.ctx).Error(err, "Cannot save the pod's checkpoint; the pod runs on without it")
		}
		return err
	}
}
