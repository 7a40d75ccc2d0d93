package podset

import (
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/agent/internal/pod/admission"
	"deckhand/agent/internal/podstate"
	"deckhand/cm"
)

// terminatingWaitLimit is how long after its SIGKILL was due a terminating pod
// is still expected to free its resources.
const terminatingWaitLimit = 30 * time.Second

// admissionProgress is what admission remembers of a waiting pod between passes over the queue.
type admissionProgress struct {
	// nodeRequested means that the Node is being read from the API server for this pod.
	nodeRequested bool
	// freshNode is the result of that read.
	freshNode *v1.Node
	// wait is why the pod waits, as its worker was last told.
	wait string
	// needsPlacement means that the node has enough of everything by amount, but
	// not the exclusive CPUs, memory or devices that the pod needs, or that an
	// older pod waits for some of those.
	needsPlacement bool
}

// A decision is the outcome of one attempt to admit a pod. At most one field is
// set, and the zero value admits it.
type decision struct {
	wait      string // why it must wait
	rejection *cm.Rejection
}

// tryAdmit reserves a pod's resources, or says why it must wait or is rejected.
// It is the kubelet's canAdmitPod. A rejection is final, and a controller answers
// it with a new pod, so the pod waits for whatever could still let it in.
func (st *state) tryAdmit(e *entry) decision {
	if e.origin.Static() && st.predecessorRuns(e) {
		return decision{wait: "the pod that it replaces is still running"}
	}
	if rejection := st.runAdmitHandlers(e.pod); rejection != nil {
		return decision{rejection: rejection}
	}
	node := e.admission.freshNode
	if node == nil {
		node = st.Node.Current()
	}
	if rejection := admission.CheckPlacement(e.pod, node, e.origin.Static()); rejection != nil {
		return st.rejectOnFreshNode(e, rejection)
	}
	if ports := st.checkHostPorts(e); ports != (decision{}) {
		return ports
	}
	err := st.Resources.Admit(e.pod, node)
	if err == nil {
		return decision{}
	}
	rejection, is := errors.AsType[*cm.Rejection](err)
	if !is {
		return decision{rejection: &cm.Rejection{Reason: "UnexpectedAdmissionError", Message: err.Error()}}
	}
	e.admission.needsPlacement = len(rejection.Insufficient) == 0
	waitForRoom := decision{wait: "waiting for terminating pods to free their resources: " + rejection.Message}
	if st.fitsWithoutTerminating(e.pod, node) {
		return waitForRoom
	}
	if preempting := st.preemptFor(e.pod, node); preempting {
		return waitForRoom
	}
	return st.rejectOnFreshNode(e, rejection)
}

func (s *Set) runAdmitHandlers(pod *v1.Pod) *cm.Rejection {
	for _, handler := range s.AdmitHandlers {
		if rejection := handler(pod); rejection != nil {
			return rejection
		}
	}
	return nil
}

// predecessorRuns reports whether another static pod of the same name has yet to stop.
func (st *state) predecessorRuns(e *entry) bool {
	for _, other := range st.entries {
		if other != e && other.origin.Static() && nameOf(other.pod) == nameOf(e.pod) && other.holdsResources() {
			return true
		}
	}
	return false
}

// rejectOnFreshNode rejects a pod only if the Node was read from the API server
// for it, since the scheduler may have seen a newer Node than the cached one.
// Until then it starts that read, and has the pod wait.
func (st *state) rejectOnFreshNode(e *entry, rejection *cm.Rejection) decision {
	if e.admission.freshNode != nil {
		return decision{rejection: rejection}
	}
	if !e.admission.nodeRequested {
		e.admission.nodeRequested = true
		st.children.Go(func() {
			node := st.Node.Refresh(st.ctx)
			st.inbox.Send(func(*state) { e.admission.freshNode = node })
		})
	}
	return decision{wait: "reading the Node afresh: " + rejection.Message}
}

// holdsResources reports whether a pod may hold host ports and resources.
func (e *entry) holdsResources() bool {
	return e.admitted && e.Snapshot().Stage < podstate.Stopped && !podstate.Terminal(e.pod.Status.Phase)
}

// isTerminating reports whether a pod holds resources, and is expected to free them soon.
func (e *entry) isTerminating() bool {
	if termination := e.Snapshot().Checkpoint.Termination; termination != nil {
		return e.holdsResources() && time.Since(termination.Deadline) < terminatingWaitLimit
	}
	return e.holdsResources() && (e.removed || e.preempted || e.pod.DeletionTimestamp != nil)
}

// hasNoSpec is true of an orphan, whose ports and requests are therefore not known.
func (e *entry) hasNoSpec() bool { return len(e.pod.Spec.Containers) == 0 }

// checkHostPorts rejects a pod whose host port is taken, unless by a terminating pod.
func (st *state) checkHostPorts(e *entry) (result decision) {
	wanted := admission.HostPorts(e.pod)
	if len(wanted) == 0 {
		return decision{}
	}
	for _, other := range st.entries {
		if !other.holdsResources() {
			continue
		}
		if other.hasNoSpec() && other.isTerminating() {
			result.wait = st.mention(other.pod, e.pod) + " is terminating, and its host ports are not known"
		} else if port, conflict := admission.PortConflict(wanted, admission.HostPorts(other.Snapshot().Pod)); conflict {
			holder := st.mention(other.pod, e.pod)
			if !other.isTerminating() {
				return decision{rejection: portRejection(port, holder)}
			}
			result.wait = portTaken(port, holder) + ", which is terminating"
		}
	}
	return result
}

// mention names another pod in the status and events of reader. In a cluster, those
// who may read them need not be allowed to know the pods of other namespaces.
func (s *Set) mention(other, reader *v1.Pod) string {
	if other.Namespace != reader.Namespace && !s.Standalone() {
		return "a pod of another namespace"
	}
	return "pod " + nameOf(other).String()
}

func portTaken(port v1.ContainerPort, holder string) string {
	return fmt.Sprintf("host port %d/%s is taken by %s", port.HostPort, port.Protocol, holder)
}

func portRejection(port v1.ContainerPort, holder string) *cm.Rejection {
	return &cm.Rejection{Reason: "NodePorts", Message: "Predicate NodePorts failed: " + portTaken(port, holder)}
}

// fitsWithoutTerminating reports whether a pod may fit once the terminating pods have gone.
func (st *state) fitsWithoutTerminating(pod *v1.Pod, node *v1.Node) bool {
	var terminating []types.UID
	for uid, other := range st.entries {
		if !other.isTerminating() {
			continue
		}
		if other.hasNoSpec() {
			return true
		}
		terminating = append(terminating, uid)
	}
	_, err := st.Resources.Fit(pod, node, terminating...)
	return err == nil
}
