export function GET(request) {
  return Response.redirect(new URL("/saved", request.url));
}
