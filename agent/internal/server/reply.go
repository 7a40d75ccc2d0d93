package server

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/klog/v2"
)

// A refusal is an error with the HTTP status that tells of it.
type refusal struct {
	status int
	text   string
}

func (r *refusal) Error() string { return r.text }

func refuse(status int, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

// handle is a handler that returns an error instead of writing it. It must not
// return one after it has begun its reply.
type handle func(http.ResponseWriter, *http.Request) error

func (h handle) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	err := h(w, r)
	if refused, ok := errors.AsType[*refusal](err); ok {
		http.Error(w, err.Error(), refused.status)
	} else if err != nil {
		// The query is left out, since a command may hold a secret.
		klog.FromContext(r.Context()).V(1).Info("A request failed", "path", r.URL.Path, "err", err)
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

func reply(w http.ResponseWriter, contentType string, body []byte) error {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, _ = w.Write(body) // A client that has gone cannot be told.
	return nil
}

func replyJSON[T any](w http.ResponseWriter, value T) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return reply(w, "application/json", body)
}
