package certs

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/internal/backoff"
	"deckhand/internal/sleep"
)

const (
	// approvalTimeout is how long a CSR may stay pending before another is made.
	approvalTimeout = 15 * time.Minute
	// maxSleep bounds each sleep, so that a suspend or a clock step cannot delay a renewal for long.
	maxSleep = time.Hour
	// storeRetry is how often a certificate that could not be stored is tried again.
	storeRetry = time.Minute
)

// errNotIssued marks a CSR that was created but gave no usable certificate.
var errNotIssued = errors.New("no certificate was issued")

// A renewer rotates one certificate through CertificateSigningRequests. One
// goroutine runs it; others read only current, pending and failures.
type renewer struct {
	store  store
	signer string
	usage  certificatesv1.KeyUsage
	node   string

	current  atomic.Pointer[tls.Certificate]
	pending  atomic.Pointer[string] // the name of the request that awaits approval
	failures atomic.Int64
	// unstored is the current certificate and its key, until the store has them.
	unstored *pemPair
	// A failed request is cheap to retry. A CSR that gives no certificate leaves an
	// object behind in the cluster, so it is retried more slowly.
	requestBackoff, denialBackoff backoff.Exponential
	// renewAfter is the fraction of a certificate's life after which it is renewed.
	// It is random, so that nodes that joined together do not renew together.
	renewAfter float64
}

type pemPair struct{ certificate, key []byte }

func newRenewer(s store, signer string, usage certificatesv1.KeyUsage, node string) *renewer {
	return &renewer{store: s, signer: signer, usage: usage, node: node, renewAfter: 0.7 + 0.2*rand.Float64(),
		requestBackoff: backoff.Exponential{Initial: 500 * time.Millisecond, Max: 8 * time.Second},
		denialBackoff:  backoff.Exponential{Initial: 2 * time.Second, Max: 5 * time.Minute}}
}

func (r *renewer) subject() pkix.Name {
	return pkix.Name{CommonName: "system:node:" + r.node, Organization: []string{"system:nodes"}}
}

// untilRenewal is zero or less if a new certificate is due.
func (r *renewer) untilRenewal() time.Duration {
	current := r.current.Load()
	if current == nil {
		return 0
	}
	life := current.Leaf.NotAfter.Sub(current.Leaf.NotBefore)
	return time.Until(current.Leaf.NotBefore.Add(time.Duration(float64(life) * r.renewAfter)))
}

// obtain asks for a certificate with a new key, waits for it, and stores it.
func (r *renewer) obtain(ctx context.Context, client *kube.Client, template x509.CertificateRequest) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	if err != nil {
		return err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return err
	}
	template.Subject = r.subject()
	requestPEM, err := certutil.MakeCSRFromTemplate(key, &template)
	if err != nil {
		return err
	}
	requests := client.CertificateSigningRequests()
	request, err := requests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "csr-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: requestPEM, SignerName: r.signer, Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, r.usage},
		},
	})
	if err != nil {
		return fmt.Errorf("ask for a certificate: %w", err)
	}
	logger := klog.FromContext(ctx).WithValues("request", request.Name, "signer", r.signer)
	logger.Info("Waiting for a certificate request to be approved")
	r.pending.Store(&request.Name)
	defer r.pending.Store(nil)
	issued, err := await(ctx, requests, request.Name)
	if err != nil {
		return fmt.Errorf("%w for request %s: %w", errNotIssued, request.Name, err)
	}
	pair, err := parsePair(issued, keyPEM)
	if err != nil {
		return fmt.Errorf("%w for request %s that can be used: %w", errNotIssued, request.Name, err)
	}
	// A full disk must not cost the node its place in the cluster, so the
	// certificate is used even if it cannot be kept.
	r.unstored = &pemPair{issued, keyPEM}
	r.flush(ctx)
	r.current.Store(pair)
	logger.Info("Obtained a certificate", "expires", pair.Leaf.NotAfter)
	return nil
}

// flush stores the current certificate, if that is still to do.
func (r *renewer) flush(ctx context.Context) {
	if r.unstored == nil {
		return
	}
	if err := r.store.save(r.unstored.certificate, r.unstored.key); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot store a certificate, so a restart would lose it; still trying", "signer", r.signer)
		return
	}
	r.unstored = nil
}

// rest waits for at most d, or until wake receives. While a certificate is not stored, it returns
// early and tries again: the one on disk will expire, and the next start would have no other.
func (r *renewer) rest(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	if r.unstored != nil {
		d = min(d, storeRetry)
	}
	sleepBounded(ctx, d, wake)
	r.flush(ctx)
}

// await watches a CSR until it has a certificate, or is denied, deleted or timed out.
func await(ctx context.Context, requests kube.Resource[certificatesv1.CertificateSigningRequest], name string) (issued []byte, err error) {
	ctx, expire := context.WithTimeoutCause(ctx, approvalTimeout, fmt.Errorf("it was not approved and signed within %v", approvalTimeout))
	defer expire()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	deleted := errors.New("it was deleted")
	check := func(request *certificatesv1.CertificateSigningRequest) {
		for _, c := range request.Status.Conditions {
			if c.Type == certificatesv1.CertificateDenied || c.Type == certificatesv1.CertificateFailed {
				end(fmt.Errorf("it is marked %s: %s: %s", c.Type, c.Reason, c.Message))
				return
			}
		}
		if len(request.Status.Certificate) > 0 {
			issued = request.Status.Certificate
			end(nil)
		}
	}
	requests.ListAndWatch(ctx, kube.ByName(name), kube.Handler[certificatesv1.CertificateSigningRequest]{
		Replace: func(found []*certificatesv1.CertificateSigningRequest) {
			if len(found) == 0 {
				end(deleted)
				return
			}
			check(found[0])
		},
		Update: check,
		Delete: func(*certificatesv1.CertificateSigningRequest) { end(deleted) },
	})
	if issued == nil {
		return nil, context.Cause(ctx)
	}
	return issued, nil
}

// backOff waits after a failed attempt, and resets the backoff after a good one.
// stillDue means that the new certificate is itself due for renewal, as happens
// when the CA is about to expire. It then waits too.
func (r *renewer) backOff(ctx context.Context, err error, stillDue bool) {
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		r.failures.Add(1)
		klog.FromContext(ctx).Error(err, "Cannot obtain a certificate; still trying", "signer", r.signer)
	}
	switch {
	case errors.Is(err, errNotIssued), err == nil && stillDue:
		r.denialBackoff.Wait(ctx)
	case err != nil:
		r.requestBackoff.Wait(ctx)
	default:
		r.denialBackoff.Reset()
		r.requestBackoff.Reset()
	}
}

// sleepBounded waits for at most d, or until wake receives.
func sleepBounded(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	sleep.OrUntil(ctx, min(d, maxSleep), wake)
}
