package actions

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	api "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/pod/plan"
	"deckhand/agent/internal/podstate"
	"deckhand/internal/backoff"
	"deckhand/internal/httpget"
)

// A PostStartError means that a container was started, but its postStart hook
// failed, so that it must be killed.
type PostStartError struct {
	ContainerID string
	Err         error
}

func (e *PostStartError) Error() string { return e.Err.Error() }

func (x *execution) runPostStart(ctx context.Context, c podstate.Container, id string) error {
	if !c.HasPostStart() {
		return nil
	}
	x.Observe() // The hook may take long, and the status should show the container meanwhile.
	err := x.runHook(ctx, c.Container, id, c.Lifecycle.PostStart)
	if err == nil { // The container turns ready only after this write, unless the disk fails or hangs.
		awaitWrite(ctx, x.SetPostStartPending(id, false), checkpointTimeout)
		return nil
	}
	if ctx.Err() != nil {
		return err
	}
	err = fmt.Errorf("postStart hook failed: %w", err)
	x.warn("FailedPostStartHook", err)
	return &PostStartError{ContainerID: id, Err: err}
}

// resumePostStart runs the hook of a container that runs already. If the
// checkpoint cannot be written, the hook may have succeeded with no record of
// it. It is then skipped, since a second run could fail and kill a healthy container.
func (x *execution) resumePostStart(ctx context.Context, c podstate.Container) error {
	if written := awaitWrite(ctx, x.SetPostStartPending(x.ID, true), resumeCheckpointTimeout); written {
		return x.runPostStart(ctx, c, x.ID)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	x.SetPostStartPending(x.ID, false)
	x.warn("SkippedPostStartHook", errors.New("the postStart hook may not have finished, but is not run again because the pod's checkpoint cannot be written"))
	return nil
}

// awaitWrite reports whether a write of the checkpoint has succeeded in time.
func awaitWrite(ctx context.Context, result <-chan error, timeout time.Duration) (written bool) {
	select {
	case err := <-result:
		return err == nil
	case <-ctx.Done():
	case <-time.After(timeout):
	}
	return false
}

// runPreStop succeeds even if the hook fails: the container is stopped all the same.
func (x *execution) runPreStop(ctx context.Context) error {
	c, _ := podstate.ContainerNamed(x.Pod, x.Container)
	if err := x.runHook(ctx, c.Container, x.ID, c.Lifecycle.PreStop); err != nil && ctx.Err() == nil {
		x.warn("FailedPreStopHook", fmt.Errorf("preStop hook failed: %w", err))
	}
	return ctx.Err()
}

// runHook has no time limit, as the API sets none. The plan cancels a preStop
// hook when its container has exited.
func (x *execution) runHook(ctx context.Context, c *v1.Container, id string, hook *v1.LifecycleHandler) error {
	switch {
	case hook.Exec != nil:
		reply, err := x.Runtime.ExecSync(ctx, &api.ExecSyncRequest{ContainerId: id, Cmd: hook.Exec.Command})
		if err != nil {
			return runtimeMessage(err)
		}
		if code := reply.GetExitCode(); code != 0 { // Its output may hold secrets, and events are widely read.
			return fmt.Errorf("its command exited with code %d", code)
		}
		return nil
	case hook.HTTPGet != nil:
		return x.httpHook(ctx, c, id, *hook.HTTPGet)
	case hook.Sleep != nil:
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(podstate.Seconds(hook.Sleep.Seconds)):
			return nil
		}
	}
	return errors.New("it has none of exec, httpGet and sleep")
}

// httpHook succeeds on any answer, as the kubelet's does.
func (x *execution) httpHook(ctx context.Context, c *v1.Container, id string, action v1.HTTPGetAction) error {
	ips := x.podIPs()
	if x.Observed.ByID(id) != nil && len(ips) == 0 && len(x.Observed.Sandboxes) > 0 {
		ips = plan.PodIPs(x.Pod, &x.Observed.Sandboxes[0], x.Node.IPs) // The sandbox is not ready, but may still be reachable.
	}
	var ip string
	if len(ips) > 0 {
		ip = ips[0]
	}
	request, err := httpget.New(&action, c, ip, x.HookUserAgent)
	if err != nil {
		return err
	}
	_, _, err = request.Do(ctx)
	// The agent's own trouble, such as a lack of descriptors, must not fail the hook.
	retry := backoff.Exponential{Max: time.Second}
	for httpget.NotSent(err) && retry.Wait(ctx) {
		_, _, err = request.Do(ctx)
	}
	if !errors.Is(err, http.ErrSchemeMismatch) {
		return err
	}
	// Old manifests say HTTPS for a plain server, from when the scheme was ignored.
	x.Events.Event(x.Pod, v1.EventTypeWarning, "LifecycleHTTPFallback", "A hook's scheme is HTTPS, but its server speaks HTTP; set the scheme to HTTP")
	plain := action
	plain.Scheme, plain.HTTPHeaders = v1.URISchemeHTTP, nil
	for _, header := range action.HTTPHeaders {
		if !strings.EqualFold(header.Name, "Authorization") {
			plain.HTTPHeaders = append(plain.HTTPHeaders, header)
		}
	}
	return x.httpHook(ctx, c, id, plain)
}
