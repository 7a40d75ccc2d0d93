// Package wake lets goroutines wait for a change instead of polling for it.
package wake

import (
	"context"
	"sync"
	"time"
)

// A Signal wakes all who wait for it. The zero value is ready for use.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Fire closes. Take it before looking at
// the state, so that no change falls between the look and the wait.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Fire wakes the waiters. It never blocks.
func (s *Signal) Fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// A Backoff spaces out retries, from 100 ms to 10 s.
type Backoff struct{ delay time.Duration }

// Next returns the delay before the next try.
func (b *Backoff) Next() time.Duration {
	b.delay = min(max(2*b.delay, 100*time.Millisecond), 10*time.Second)
	return b.delay
}

// Wait returns after the next delay, or sooner if early, which may be nil,
// is closed. Its error is the context's.
func (b *Backoff) Wait(ctx context.Context, early <-chan struct{}) error {
	select {
	case <-ctx.Done():
	case <-early:
	case <-time.After(b.Next()):
	}
	return ctx.Err()
}
