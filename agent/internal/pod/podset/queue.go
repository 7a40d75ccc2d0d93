package podset

import (
	"time"

	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/pod/admission"
	"deckhand/agent/internal/podstate"
	"deckhand/cm"
)

// admitQueued makes one pass over the admission queue, oldest pod first. Each
// pod is admitted, is rejected, or stays in the queue.
func (st *state) admitQueued() {
	pass := queuePass{state: st}
	for _, e := range st.admissionQueue {
		if e.removed || e.pod.DeletionTimestamp != nil || e.Snapshot().Stage > podstate.Admitting {
			continue // It was deleted or terminated while it waited.
		}
		began := time.Now()
		outcome := pass.decide(e)
		took := time.Since(began)
		switch {
		case outcome.wait != "":
			pass.keepWaiting(e, outcome.wait)
		case outcome.rejection != nil:
			st.reject(e, outcome.rejection)
		default:
			pass.admit(e)
		}
		if outcome.wait == "" && st.OnDecision != nil {
			st.OnDecision(e.pod, outcome.rejection, took)
		}
	}
	st.admissionQueue = pass.waiting
}

// A queuePass is one pass over the admission queue. It keeps the queue fair: a
// pod may overtake waiting ones only if there will be room for all of them once
// the terminating pods have gone.
type queuePass struct {
	*state
	// waiting has the pods that this pass has left in the queue so far.
	waiting []*entry
	// preemptor is a waiting critical pod for which victims are terminating. No
	// ordinary pod may take the room that they free.
	preemptor *entry

	// committed is what the pods that stay request, plus waiting[:counted]. It is
	// nil until a pod waits, so that the usual pass sums nothing.
	committed v1.ResourceList
	counted   int
	// firstWaitingFor has, for each resource, the oldest waiting pod that requests it.
	firstWaitingFor map[v1.ResourceName]*entry
}

func (p *queuePass) decide(e *entry) decision {
	if !cm.IsCritical(e.pod) {
		if p.preemptor != nil {
			return decision{wait: "room is being made for " + p.mention(p.preemptor.pod, e.pod) + ", which is critical"}
		}
		if older := p.wouldDisplace(e); older != nil {
			return decision{wait: p.mention(older.pod, e.pod) + " came first, and waits for the same room"}
		}
	}
	outcome := p.tryAdmit(e)
	if outcome.wait != "" && cm.IsCritical(e.pod) && p.anyVictimTerminating() {
		p.preemptor = e
	}
	return outcome
}

func (p *queuePass) keepWaiting(e *entry, why string) {
	if why != e.admission.wait {
		e.admission.wait = why
		e.SetAdmissionWait(why)
	}
	p.waiting = append(p.waiting, e)
}

func (p *queuePass) admit(e *entry) {
	e.admitted = true
	e.admission = admissionProgress{}
	if p.committed != nil {
		addResources(p.committed, e.requests())
	}
	e.Admit()
}

func (st *state) reject(e *entry, rejection *cm.Rejection) {
	e.admission = admissionProgress{}
	e.Terminate(podstate.Termination{Cause: podstate.Rejected, Reason: rejection.Reason, Message: rejection.Message, Deadline: time.Now()})
	if st.Standalone() {
		st.rejected = append(st.rejected, e)
	}
}

// wouldDisplace returns a waiting pod whose room e would take, or nil.
func (p *queuePass) wouldDisplace(e *entry) *entry {
	if len(p.waiting) == 0 {
		return nil
	}
	ports := admission.HostPorts(e.pod)
	exclusive := p.Resources.Exclusive(e.pod)
	for _, older := range p.waiting {
		if older.admission.needsPlacement && exclusive.Len() > 0 && exclusive.Intersection(p.Resources.Exclusive(older.pod)).Len() > 0 {
			e.admission.needsPlacement = true // So later pods leave it its other resources too.
			return older
		}
		if len(ports) > 0 {
			if _, conflict := admission.PortConflict(ports, admission.HostPorts(older.pod)); conflict {
				return older
			}
		}
	}
	p.updateCommitted()
	allocatable := p.Resources.Allocatable()
	for name, amount := range e.requests() {
		capacity, known := allocatable[name]
		if node := p.Node.Current(); !known && node != nil {
			capacity, known = node.Status.Allocatable[name] // An extended resource that someone patched in.
		}
		if !known || amount.IsZero() || p.firstWaitingFor[name] == nil {
			continue
		}
		amount.Add(p.committed[name])
		if amount.Cmp(capacity) > 0 {
			return p.firstWaitingFor[name]
		}
	}
	return nil
}

// updateCommitted adds the pods that have not been counted yet.
func (p *queuePass) updateCommitted() {
	if p.committed == nil {
		p.committed = v1.ResourceList{}
		p.firstWaitingFor = map[v1.ResourceName]*entry{}
		for _, e := range p.entries {
			if e.holdsResources() && !e.isTerminating() {
				addResources(p.committed, e.requests())
			}
		}
	}
	for _, e := range p.waiting[p.counted:] {
		requests := e.requests()
		addResources(p.committed, requests)
		for name, amount := range requests {
			if p.firstWaitingFor[name] == nil && !amount.IsZero() {
				p.firstWaitingFor[name] = e
			}
		}
	}
	p.counted = len(p.waiting)
}

// requests reads the snapshot's pod, which has the allocated resources during a resize.
func (e *entry) requests() v1.ResourceList { return cm.PodRequests(e.Snapshot().Pod) }

func addResources(total, more v1.ResourceList) {
	for name, amount := range more {
		sum := total[name].DeepCopy()
		sum.Add(amount)
		total[name] = sum
	}
}
