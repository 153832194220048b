"""Every query's exact Hessian from one forward sweep.

For each query, H is the sum over nonlinear operations of J' (adjoint . operation'') J, where J is the Jacobian
of the operation's inputs with respect to the labels. One ordinary backward pass per query gives the adjoints.
One sweep carries J forward for all directions at once, shared by the queries, and each nonlinear operation
adds a Gram product on the way. There is no double backward pass, and nearly all the work is matrix products.

`tape` records the operations, `sweep` carries the tangents, and `rules` says what each kind of operation does
to them. A tangent has its tensor's shape plus one last, contiguous axis of directions.
"""
