package stats

import (
	"sync"
	"time"
)

// rateWindow is the least time over which a rate is taken. A CPU quota is spent
// in bursts, which a shorter one would show.
const rateWindow = 5 * time.Second

// A rate turns readings of CPU time into a number of cores.
type rate struct {
	mu           sync.Mutex
	older, newer sample
}

type sample struct {
	at   time.Time
	used time.Duration
}

// add takes a reading, and returns the rate in billionths of a core. The first
// rate is the mean since born, when nothing had been used.
func (r *rate) add(born time.Time, now sample) uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer.at.IsZero() || now.used < r.older.used { // Or its cgroup was made anew.
		r.older, r.newer = sample{at: born}, now
	} else if now.at.Sub(r.newer.at) >= rateWindow {
		r.older, r.newer = r.newer, now
	}
	elapsed := now.at.Sub(r.older.at)
	if elapsed <= 0 || now.used < r.older.used {
		return 0
	}
	return uint64(float64(now.used-r.older.used) / float64(elapsed) * 1e9)
}
