package kube

import (
	"context"
	"math/rand/v2"
	"time"
)

// A Backoff spaces out retries. Delays double from First up to Limit, and each
// is cut by up to half at random, so that the nodes of a cluster do not return
// to a restarted API server in step.
type Backoff struct {
	First, Limit time.Duration
	last         time.Duration
}

// Next returns the delay before the next try.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, b.First), b.Limit)
	return b.last - rand.N(b.last/2+1)
}

// Wait sleeps for the next delay. It returns false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(b.Next()):
		return true
	}
}

// Reset makes the next delay the first again.
func (b *Backoff) Reset() { b.last = 0 }
