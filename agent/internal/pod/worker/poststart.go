package worker

import (
	"maps"
	"time"

	"deckhand/agent/internal/podstate"
)

// postStartResumeLimit is how long after its container's start a new agent still runs
// a pending postStart hook. An older mark may have outlived its hook, on a disk
// that was full or under an agent that does not know such marks.
const postStartResumeLimit = 5 * time.Minute

// postStartRecorder returns an action's SetPostStartPending, which runs in the action's goroutine.
func (s *state) postStartRecorder(action *runningAction) func(id string, pending bool) <-chan error {
	return func(id string, pending bool) <-chan error {
		if !pending {
			action.postStartDone = id
		}
		result := make(chan error, 1)
		s.inbox.Send(func(s *state) {
			s.setPostStartPending(id, pending)
			s.checkpointer.results = append(s.checkpointer.results, result)
		})
		return result
	}
}

func (s *state) setPostStartPending(id string, pending bool) {
	s.Checkpoint.PostStartPending = withEntry(s.Checkpoint.PostStartPending, id, pending)
	maps.DeleteFunc(s.Checkpoint.PostStartPending, func(_ string, pending bool) bool { return !pending })
	s.checkpointNow()
}

// dropDoubtfulPostStarts forgets each pending hook of an adopted pod that may in
// fact have succeeded. A second run could fail, and kill a healthy container.
func (s *state) dropDoubtfulPostStarts() {
	for id := range s.Checkpoint.PostStartPending {
		instance := s.Observed.ByID(id)
		if instance == nil || instance.State != podstate.Running {
			continue
		}
		// A status shows a container as waiting until its hook has succeeded.
		status := podstate.ContainerStatus(s.Previous, instance.Name)
		reportedRunning := status != nil && bareID(status.ContainerID) == id && (status.State.Running != nil || status.Ready)
		if reportedRunning || time.Since(instance.StartedAt) > postStartResumeLimit {
			s.setPostStartPending(id, false)
		}
	}
}
